"""The `torch` back end's experts: all of a rank's in one module, as two grouped matrix products.

The dispatcher sorts tokens by expert, and does all communication, also for expert tensor parallelism (ETP).
The weights are stacked, but a checkpoint stores them expert by expert, under the keys of Megatron's experts.
"""

from itertools import accumulate
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from torch import Tensor


class GroupedExperts(torch.nn.Module):
    """This rank's experts, each a gated MLP. It takes the place of Megatron's `SequentialMLP`."""

    def __init__(self, count: int, config: Any, pg_collection: Any, **unused: Any) -> None:
        super().__init__()
        self.config = config
        hidden, width = config.hidden_size, config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        self.linear_fc1 = StackedLinear((count, 2 * width, hidden), config, pg_collection, axis=0, sections=2)
        self.linear_fc2 = StackedLinear((count, hidden, width), config, pg_collection, axis=1)

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """From sorted tokens [n, H] and their routing weights [n] to weighted outputs [n, H], and no bias."""
        counts = tokens_per_expert.tolist()
        gate, up = self.linear_fc1(tokens, counts).chunk(2, -1)
        inner = self.config.activation_func(gate) * up * weights[:, None]
        return self.linear_fc2(inner.to(tokens.dtype), counts), None

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> dict[str, Any]:
        return {
            f"{prefix}{name}.weight": linear.checkpoint_entry(f"{prefix}experts.{name}.weight", linear.weight)
            for name, linear in (("linear_fc1", self.linear_fc1), ("linear_fc2", self.linear_fc2))
        }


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
        # Megatron's mark of a weight whose replicas are the dense weights', and not the experts' own.
        vars(self.weight)["allreduce"] = (
            config.expert_model_parallel_size == 1
            and config.expert_tensor_parallel_size == config.tensor_model_parallel_size
        )

    def forward(self, tokens: Tensor, counts: list[int]) -> Tensor:
        """From [n, in] to [n, out]. The first `counts[0]` tokens are the first expert's, and so on."""
        return grouped_linear(tokens, self.weight, counts)

    def checkpoint_entry(self, key: str, stacked: Tensor) -> ShardedTensorFactory:
        """Describe a tensor like the weight as a piece for each expert and section, in memory order."""
        ep, etp, count = self._groups.ep, self._groups.expt_tp, len(stacked)

        def cut(key: str, tensor: Tensor, replica_id: Any, flattened_range: None) -> list[ShardedTensor]:
            return [
                ShardedTensor.from_rank_offsets(
                    key,
                    piece,
                    (0, ep.rank() * count + expert, ep.size() * count),
                    (1 + self._axis, section * etp.size() + etp.rank(), self._sections * etp.size()),
                    replica_id=replica_id,
                    prepend_axis_num=1,
                )
                for expert, matrix in enumerate(tensor)
                for section, piece in enumerate(matrix.chunk(self._sections, self._axis))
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
