"""The one-pass head, for a loss that is a sum over tokens.

A chunk's gradient is known as soon as its logprobs are, so it is formed while the logits still exist.
That takes three matrix products, where building the logits again takes four.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from megarl_kernels.arguments import check_token_weights
from megarl_kernels.head import Head, Sweep
from megarl_kernels.kept import KeptSets
from megarl_kernels.softmax import Softmax

TokenLoss = Callable[..., Tensor]  # of a slice of rows, and of `linear_logprob`'s results for those rows


def linear_token_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    token_loss: TokenLoss,
    temperature: float = 1.0,
    backend: str = "torch",
    *,
    token_weights: Tensor | None = None,
    logit_scale: float = 1.0,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    reduce_hidden_grad: bool = True,
    weight_grad: Tensor | None = None,
    chunk_size: int | None = None,
    kept: KeptSets | None = None,
) -> tuple[Tensor, ...]:
    """Return the 0-dim loss `sum(token_weights * losses)`, and the detached logprob and entropy [T].

    The arguments not listed here are those of `linear_logprob`.

    Args:
        token_loss: called once per chunk as `token_loss(rows, logprob, entropy)`. It returns one loss for
            each of those rows, which depends on no other row.
        token_weights: float32 [T]: mask, denominator and fp16 scale, applied before any rounding to half
            precision. A row of weight 0 adds nothing, even if its loss is not finite.
        weight_grad: is added to during this call, so the loss's upstream gradient must be 1.
        kept: with it, the kept logprob is a fourth argument of `token_loss`, and a fourth result.
    """
    sharding = (vocab_size, group, reduce_hidden_grad)
    head = Head.checked(
        hidden, weight, targets, temperature, backend, logit_scale, *sharding, weight_grad, chunk_size, kept
    )
    if token_weights is None:
        token_weights = hidden.new_ones(len(hidden), dtype=torch.float32)
    check_token_weights(token_weights, targets)
    return _LinearTokenLoss.apply(*head.autograd_inputs(hidden, weight), head, token_loss, token_weights)


class _LinearTokenLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        anchor: Tensor,
        head: Head,
        token_loss: TokenLoss,
        token_weights: Tensor,
    ) -> tuple[Tensor, ...]:
        wanted = ctx.needs_input_grad[:3]
        sweep = Sweep(head, hidden, weight, wanted)
        losses, *outputs = (
            token_weights.new_empty(len(hidden)) for _ in range(3 if head.kept is None else 4)
        )
        for rows in head.chunks():
            logits = sweep.logits(rows)
            softmax = Softmax.over_shards(sweep.stats(rows, logits), head.group)
            results = softmax.results()
            for output, result in zip(outputs, results, strict=True):
                output[rows] = result
            if any(wanted):
                losses[rows], grads = _losses_and_grads(token_loss, rows, results, token_weights[rows])
                sweep.add_gradients(rows, logits, softmax.gradient_terms(*grads))
            else:
                losses[rows] = _losses(token_loss, rows, results)
        if sweep.d_hidden is not None:
            head.sum_over_shards_(sweep.d_hidden)
        ctx.dtype, ctx.accumulated, ctx.backward_ran = hidden.dtype, head.weight_grad is not None, False
        ctx.save_for_backward(sweep.d_hidden, sweep.d_weight)
        ctx.mark_non_differentiable(*outputs)
        return (losses * token_weights).masked_fill_(token_weights == 0, 0.0).sum(), *outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.accumulated:
            if ctx.backward_ran:
                raise RuntimeError("linear_token_loss added to weight_grad once, so backward may run once")
            ctx.backward_ran = True
            torch._assert_async(
                upstream == 1,
                "linear_token_loss has already added to weight_grad, so the loss's upstream gradient "
                "must be 1: put any factor in token_weights",
            )
        grads = [None if grad is None else _scaled(grad, upstream, ctx.dtype) for grad in ctx.saved_tensors]
        return *grads, None, None, None, None


def _scaled(grad: Tensor, upstream: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `grad` x `upstream` in `dtype`. `grad` is left as it is, as a retained graph needs it again."""
    if upstream.is_cpu and upstream.item() == 1:
        return grad.to(dtype)
    return torch.mul(grad, upstream, out=torch.empty_like(grad, dtype=dtype))


def _losses(token_loss: TokenLoss, rows: slice, results: tuple[Tensor, ...]) -> Tensor:
    losses = token_loss(rows, *results)
    if not isinstance(losses, Tensor) or losses.shape != results[0].shape:
        got = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise ValueError(
            f"token_loss must return one loss per row, a tensor of shape {list(results[0].shape)}, not {got}"
        )
    return losses


def _losses_and_grads(
    token_loss: TokenLoss, rows: slice, results: tuple[Tensor, ...], weights: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Return the rows' losses, and the gradients of their weighted sum for each of `results`."""
    with torch.enable_grad():
        leaves = tuple(result.requires_grad_() for result in results)
        losses = _losses(token_loss, rows, leaves).float()
    if not losses.requires_grad:
        return losses, [torch.zeros_like(weights)] * len(results)
    _refuse_other_leaves(losses, leaves)
    grads = torch.autograd.grad(losses, leaves, weights, materialize_grads=True)
    masked = weights == 0
    return losses.detach(), [grad.masked_fill(masked, 0.0) for grad in grads]


def _refuse_other_leaves(losses: Tensor, leaves: tuple[Tensor, ...]) -> None:
    """Raise if `token_loss` closes over a trainable tensor, which would silently get no gradient."""
    pending = [torch.autograd.graph.get_gradient_edge(losses).node]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if hasattr(node, "variable") and not any(node.variable is leaf for leaf in leaves):
            raise ValueError(
                "token_loss uses a tensor that requires a gradient, other than logprob and entropy: "
                "detach it, or use linear_logprob"
            )
        parents = {parent for parent, _ in node.next_functions if parent is not None} - seen
        seen |= parents
        pending += parents
