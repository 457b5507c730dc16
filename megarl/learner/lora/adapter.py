"""One layer's LoRA factors on one rank.

The factor on the side that tensor parallelism divides is divided like the weight, and the other is whole. So
B A has the shape of this rank's weight, and merging needs no communication:

    layer                 A          B          between the two products
    column-parallel       whole      divided    gather the tokens
    row-parallel          divided    whole      sum over the ranks, and scatter the tokens
    experts               either     the other  nothing: the dispatcher moves the tokens

Shapes use E for this rank's experts, which is 1 in any other layer, S for the slots and r for the rank.
"""

import hashlib
from dataclasses import replace
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor

from megarl.config.lora import LoraConfig
from megarl.learner.grouped_experts import grouped_linear
from megarl.learner.shards import CheckpointTensors
from megarl.models.lora import AdaptedLayer, row_slots

_MERGED_AT_ONCE = 1 << 24  # values, in float32


class Adapter(torch.nn.Module):
    """A [E, S x r, in] and B [E, out, r], for a `linear` whose weight a checkpoint stores as `pieces`."""

    slots: Tensor  # [E, out, 1]: each row's slot, or -1

    def __init__(
        self, linear: Any, pieces: list[ShardedTensor], layer: AdaptedLayer, lora: LoraConfig, seed: int
    ) -> None:
        super().__init__()
        weight, self._pieces, self._layer, self._scale = linear.weight, pieces, layer, lora.scale
        self._routed = weight.ndim == 3
        self._group = (
            parallel_state.get_expert_tensor_parallel_group()
            if self._routed
            else parallel_state.get_tensor_model_parallel_group()
        )
        experts, rows, columns = weight.shape if self._routed else (1, *weight.shape)
        whole_rows = sum(layout.shape[-2] for layout in layer.layouts.values())
        self._a_is_divided, self._b_is_divided = columns < pieces[0].global_shape[-1], rows < whole_rows
        self.a = self._factor(weight, self._initial_a(experts, columns, lora.rank, seed), self._a_is_divided)
        self.b = self._factor(weight, torch.zeros(experts, rows, lora.rank), self._b_is_divided)
        self.register_buffer(
            "slots", self._own_slots().view(experts, rows, 1).to(weight.device), persistent=False
        )
        self._base = weight.detach().to("cpu", copy=True).view(experts, rows, columns)
        self._weight = [weight]  # in a list, so that it does not become this module's parameter too
        linear.register_forward_hook(self._add_gradient_path, prepend=True)

    def forward(self, x: Tensor, counts: list[int] | None = None) -> Tensor:
        """The update's part of the layer's output. `counts` are the tokens of each expert."""
        if counts is not None:
            # Megatron sums no gradient over the ranks that divide an expert, so the whole factor's is here.
            a, b = (
                factor
                if divided
                else tensor_parallel.copy_to_tensor_model_parallel_region(factor, self._group)
                for factor, divided in ((self.a, self._a_is_divided), (self.b, self._b_is_divided))
            )
            return grouped_linear(grouped_linear(x, a, counts), self._by_slot(b), counts)
        low = x @ self.a[0].T
        if self._b_is_divided:
            low = tensor_parallel.gather_from_sequence_parallel_region(low)
        elif self._a_is_divided:
            low = tensor_parallel.reduce_scatter_to_sequence_parallel_region(low)
        return low @ self._by_slot(self.b)[0].T

    @torch.no_grad()
    def merge(self, *, on: bool = True) -> None:
        """Set the layer's weight to the base plus the update, or with `on` false to the base alone."""
        weight = self._weight[0].view(self._base.shape).copy_(self._base)
        if on:
            step = max(_MERGED_AT_ONCE // weight[0].numel(), 1)
            for part, b, a in zip(
                *(x.split(step) for x in (weight, self._by_slot(self.b.float()), self.a)), strict=True
            ):
                part.copy_(part.float().baddbmm_(b, a.float()))

    def checkpoint_tensors(self) -> CheckpointTensors:
        """The factors as a checkpoint stores them: B under each section's key, and A under the layer's."""
        b_rows = self.b.detach().flatten(0, 1).split([piece.local_shape[0] for piece in self._pieces])
        firsts = self._pieces[:: len(self._pieces) // len(self.a)]  # one for each expert
        return {
            self.a: [self._describe_a(*each) for each in zip(firsts, self.a.detach(), strict=True)],
            self.b: [self._describe_b(*each) for each in zip(self._pieces, b_rows, strict=True)],
        }

    def _add_gradient_path(self, linear: Any, args: tuple[Any, ...], output: Any) -> Any:
        """The weight has the update already. So the output stays, and the factors only get its gradient."""
        if not torch.is_grad_enabled():
            return output
        update = self(args[0].detach(), *args[1:2] * self._routed)
        if self._routed:
            return _AsIfAdded.apply(output, update)
        return _AsIfAdded.apply(output[0], update), *output[1:]

    def _by_slot(self, b: Tensor) -> Tensor:
        """B, scaled, with each row in the columns of its slot: [E, out, S x r]."""
        chosen = self.slots == torch.arange(self._layer.slot_count, device=b.device)  # [E, out, S]
        return (b[:, :, None] * self._scale * chosen[..., None]).flatten(2)

    def _factor(self, weight: Tensor, values: Tensor, divided: bool) -> torch.nn.Parameter:
        """A parameter with the marks that tell Megatron how to reduce its gradient, and to count its norm."""
        factor = torch.nn.Parameter(values.to(weight.device, weight.dtype))
        vars(factor).update(
            allreduce=getattr(weight, "allreduce", True),
            tensor_model_parallel=divided,
            sequence_parallel=not divided and not self._routed and self._group.size() > 1,
        )
        return factor

    def _initial_a(self, experts: int, columns: int, rank: int, seed: int) -> Tensor:
        """Uniform, as in PEFT. It is seeded by the layer and the expert, so every layout starts alike."""
        first, width = self._pieces[0], self._pieces[0].global_shape[-1]
        matrices = []
        for expert in range(experts):
            name = f"{seed} {self._layer.key} {expert + first.global_offset[0] * self._routed}"
            generator = torch.Generator().manual_seed(
                int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
            )
            whole = torch.rand(self._layer.slot_count * rank, width, generator=generator) * 2 - 1
            matrices.append(whole.narrow(1, first.global_offset[-1], columns) / width**0.5)
        return torch.stack(matrices)

    def _own_slots(self) -> Tensor:
        tables = {
            key: torch.full(each.shape[:-1], -1, dtype=torch.int8)
            for key, each in self._layer.layouts.items()
        }
        for key, table in tables.items():
            for rows, slot in row_slots(self._layer, key):
                table[rows] = slot
        return torch.cat(
            [
                tables[piece.key][piece.global_offset[:-2]].narrow(
                    0, piece.global_offset[-2], piece.local_shape[0]
                )
                for piece in self._pieces
            ]
        )

    def _describe_a(self, piece: ShardedTensor, data: Tensor) -> ShardedTensor:
        shape = (*piece.global_shape[:-2], len(data), piece.global_shape[-1])
        offset = (*piece.global_offset[:-2], 0, piece.global_offset[-1])
        return self._describe(piece, f"{self._layer.key}.lora_a", data, shape, offset, self._a_is_divided)

    def _describe_b(self, piece: ShardedTensor, data: Tensor) -> ShardedTensor:
        shape, offset = (*piece.global_shape[:-1], data.shape[1]), (*piece.global_offset[:-1], 0)
        return self._describe(piece, f"{piece.key}.lora_b", data, shape, offset, self._b_is_divided)

    def _describe(
        self,
        piece: ShardedTensor,
        key: str,
        data: Tensor,
        shape: tuple[int, ...],
        offset: tuple[int, ...],
        divided: bool,
    ) -> ShardedTensor:
        pipeline_replica, _, data_replica = piece.replica_id
        return replace(
            piece,
            key=key,
            data=data,
            local_shape=tuple(data.shape),
            global_shape=shape,
            global_offset=offset,
            axis_fragmentations=None,
            replica_id=(pipeline_replica, 0 if divided else self._group.rank(), data_replica),
        )


class _AsIfAdded(torch.autograd.Function):
    """`output + (update - update.detach())`, without its two temporaries of the output's size."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, update: Tensor) -> Tensor:
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad
