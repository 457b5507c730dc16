"""The `torch` back end's experts: all of a rank's in one module, as two grouped matrix products.

The dispatcher sorts tokens by expert, and does all communication, also for expert tensor parallelism (ETP).
The weights are stacked, but a checkpoint stores them expert by expert, under the keys of Megatron's experts.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from torch import Tensor


class GroupedExperts(torch.nn.Module):
    """This rank's experts, each an MLP. It takes the place of Megatron's `SequentialMLP`.

    A family's own `activate` gets the first product whole, and so decides the order of that matrix's rows.
    """

    def __init__(
        self,
        count: int,
        config: Any,
        pg_collection: Any,
        activate: Callable[[Tensor], Tensor] | None = None,
        **unused: Any,
    ) -> None:
        super().__init__()
        self.config, self._activate = config, activate or self._activate_as_configured
        hidden, width = config.hidden_size, config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        parts = 2 if config.gated_linear_unit else 1
        first, sections = (count, parts * width, hidden), 1 if activate else parts
        self.linear_fc1 = StackedLinear(first, config, pg_collection, axis=0, sections=sections)
        self.linear_fc2 = StackedLinear((count, hidden, width), config, pg_collection, axis=1)

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """From sorted tokens [n, H] and their routing weights [n] to weighted outputs [n, H], and no bias."""
        counts, first, second = tokens_per_expert.tolist(), self.linear_fc1, self.linear_fc2
        inner = first(tokens, counts)
        if first.bias is not None:
            inner = inner + _for_each_token(first.bias, counts)
        output = second((self._activate(inner) * weights[:, None]).to(tokens.dtype), counts)
        if second.bias is not None:
            output = output + _for_each_token(second.bias, counts) * weights[:, None].to(tokens.dtype)
        return output, None

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> dict[str, Any]:
        return {
            f"{prefix}{name}.{kind}": linear.checkpoint_entry(f"{prefix}experts.{name}.{kind}", tensor)
            for name, linear in (("linear_fc1", self.linear_fc1), ("linear_fc2", self.linear_fc2))
            for kind, tensor in (("weight", linear.weight), ("bias", linear.bias))
            if tensor is not None
        }

    def _activate_as_configured(self, inner: Tensor) -> Tensor:
        if not self.config.gated_linear_unit:
            return self.config.activation_func(inner)
        gate, up = inner.chunk(2, -1)
        if limit := self.config.activation_func_clamp_value:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return self.config.activation_func(gate) * up


def _for_each_token(biases: Tensor, counts: list[int]) -> Tensor:
    """From [experts, out] to [n, out]. Expanded, so that each bias's gradient is one sum in float32."""
    return torch.cat([bias.expand(count, -1) for bias, count in zip(biases, counts, strict=True)])


class StackedLinear(torch.nn.Module):
    """A linear layer for each of this rank's experts, with one weight of [experts, out, in].

    ETP divides an expert's matrix along `axis`. If that has several `sections`, as gate and up are, a rank
    holds its share of each.
    """

    def __init__(
        self, shape: tuple[int, int, int], config: Any, pg_collection: Any, axis: int, sections: int = 1
    ) -> None:
        super().__init__()
        self._groups, self._axis, self._sections = pg_collection, axis, sections
        device = torch.cuda.current_device()
        self.weight = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
        set_tensor_model_parallel_attributes(self.weight, is_parallel=True, dim=1 + axis, stride=sections)
        # [experts, out], which the caller adds. Megatron allows it only without ETP.
        self.bias = torch.nn.Parameter(self.weight.new_empty(shape[:2])) if config.add_bias_linear else None
        # Megatron's mark of a weight whose replicas are the dense weights', and not the experts' own.
        for tensor in self.parameters():
            vars(tensor)["allreduce"] = (
                config.expert_model_parallel_size == 1
                and config.expert_tensor_parallel_size == config.tensor_model_parallel_size
            )

    def forward(self, tokens: Tensor, counts: list[int]) -> Tensor:
        """From [n, in] to [n, out]. The first `counts[0]` tokens are the first expert's, and so on."""
        return grouped_linear(tokens, self.weight, counts)

    def checkpoint_entry(self, key: str, stacked: Tensor) -> ShardedTensorFactory:
        """Describe the weight or the bias as a piece for each expert and section, in memory order."""
        axis = min(self._axis, stacked.ndim - 2)
        ep, etp, count = self._groups.ep, self._groups.expt_tp, len(stacked)

        def cut(key: str, tensor: Tensor, replica_id: Any, flattened_range: None) -> list[ShardedTensor]:
            return [
                ShardedTensor.from_rank_offsets(
                    key,
                    piece,
                    (0, ep.rank() * count + expert, ep.size() * count),
                    (1 + axis, section * etp.size() + etp.rank(), self._sections * etp.size()),
                    replica_id=replica_id,
                    prepend_axis_num=1,
                )
                for expert, matrix in enumerate(tensor)
                for section, piece in enumerate(matrix.chunk(self._sections, axis))
            ]

        def join(pieces: list[Tensor]) -> Tensor:
            return torch.cat(pieces).view(stacked.shape)

        return ShardedTensorFactory(key, stacked, cut, join, (0, 0, self._groups.expt_dp.rank()))


def grouped_linear(tokens: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
    """Multiply each expert's run of `tokens` [n, in] by its matrix in `weight` [experts, out, in]."""
    if not _grouped_mm_takes(tokens, weight):
        return _ProductsInTurn.apply(tokens, weight, counts)
    ends = torch.tensor(list(accumulate(counts)), dtype=torch.int32).to(tokens.device, non_blocking=True)
    return torch.nn.functional.grouped_mm(tokens, weight.mT, offs=ends)


def _grouped_mm_takes(tokens: Tensor, weight: Tensor) -> bool:
    """Whether torch has one kernel for all the products. Its rows must be multiples of 16 bytes."""
    fits = len(tokens) > 0 and weight.dtype == torch.bfloat16 and all(n % 8 == 0 for n in weight.shape[1:])
    return fits and tokens.is_cuda and torch.cuda.get_device_capability(tokens.device) >= (8, 0)


class _ProductsInTurn(torch.autograd.Function):
    """The products one after another, in one node of the graph and with no copy to join their results."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
        ctx.save_for_backward(tokens, weight)
        ctx.counts, ctx.parameter = counts, weight
        return _products(tokens, weight.mT, counts)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (tokens, weight), counts, weight_grad = ctx.saved_tensors, ctx.counts, None
        if ctx.needs_input_grad[1]:
            weight_grad = torch.empty_like(weight)
            pairs = zip(upstream.split(counts), tokens.split(counts), strict=True)
            # As Megatron's own layers do, add straight into the float32 buffer. Autograd then gets a dummy.
            if weight.dtype == torch.float32 and hasattr(ctx.parameter, "main_grad"):
                for total, (grad, inputs) in zip(ctx.parameter.main_grad, pairs, strict=True):
                    total.addmm_(grad.T, inputs)
                ctx.parameter.grad_added_to_main_grad = True
            else:
                for result, (grad, inputs) in zip(weight_grad, pairs, strict=True):
                    torch.mm(grad.T, inputs, out=result)
        return _products(upstream, weight, counts), weight_grad, None


def _products(rows: Tensor, matrices: Tensor, counts: list[int]) -> Tensor:
    results = rows.new_empty(len(rows), matrices.shape[2])
    for run, matrix, result in zip(rows.split(counts), matrices, results.split(counts), strict=True):
        torch.mm(run, matrix, out=result)
    return results
