"""The two-pass head, for any loss: the backward pass builds each chunk's logits again."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from megarl_kernels.head import Head, Sweep
from megarl_kernels.kept import KeptSets
from megarl_kernels.softmax import Softmax


def linear_logprob(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float = 1.0,
    backend: str = "torch",
    *,
    logit_scale: float = 1.0,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    reduce_hidden_grad: bool = True,
    weight_grad: Tensor | None = None,
    chunk_size: int | None = None,
    kept: KeptSets | None = None,
) -> tuple[Tensor, ...]:
    """Return each target's logprob and each row's entropy: float32 [T], both differentiable.

    The logits are `hidden @ weight.T * logit_scale / temperature`.

    Args:
        hidden: [T, H] in float32, bfloat16 or float16.
        weight: [V, H] of the same type. With `group`, this rank's shard; all shards have V rows.
        targets: [T] ids in the whole vocabulary.
        backend: "torch" or "triton".
        vocab_size: the whole vocabulary without padding. Rows past it are never read.
        group: the tensor-parallel ranks, which all pass the same `hidden` and `targets`.
        reduce_hidden_grad: if False, `hidden` gets only this rank's part of its gradient.
        weight_grad: [V, H] in float32 or the weight's type. The weight's gradient is added to it in
            place, and autograd gets none.
        chunk_size: the rows whose logits exist at a time: by default 512 on a CPU, and on a GPU 2,048, or
            4,096 if V is at most 65,536.
        kept: what top-k or top-p sampling kept, as (ids [N], sizes [T]) on the CPU: each row's distinct ids,
            end to end. A third result is then the logprob among only those. A size of 0 keeps all ids.
    """
    sharding = (vocab_size, group, reduce_hidden_grad)
    head = Head.checked(
        hidden, weight, targets, temperature, backend, logit_scale, *sharding, weight_grad, chunk_size, kept
    )
    return _LinearLogprob.apply(*head.autograd_inputs(hidden, weight), head)


class _LinearLogprob(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, anchor: Tensor, head: Head) -> tuple[Tensor, ...]:
        sweep = Sweep(head, hidden, weight)
        stats = hidden.new_empty(4, 1 if head.kept is None else 2, len(hidden), dtype=torch.float32)
        for rows in head.chunks():
            stats[..., rows] = sweep.stats(rows, sweep.logits(rows))
        softmax = Softmax.over_shards(stats, head.group if len(hidden) else None)
        ctx.head = head
        ctx.save_for_backward(hidden, weight, *softmax)
        return softmax.results()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, *softmax = ctx.saved_tensors
        terms = Softmax(*softmax).gradient_terms(*d_results)
        sweep = Sweep(ctx.head, hidden, weight, ctx.needs_input_grad[:3])
        for rows in ctx.head.chunks():
            sweep.add_gradients(rows, sweep.logits(rows), terms[..., rows])
        if sweep.d_hidden is not None:
            ctx.head.sum_over_shards_(sweep.d_hidden)
        # Autograd rounds each gradient to its input's type.
        return sweep.d_hidden, sweep.d_weight, None, None
