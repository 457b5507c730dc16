"""All the LoRA adapters of one rank."""

import contextlib
from collections.abc import Iterator

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from megatron.core.models.hybrid.hybrid_model import HybridModel

from megarl.config.lora import LoraConfig
from megarl.learner.lora.adapter import Adapter
from megarl.learner.shards import CheckpointTensors, checkpoint_tensors
from megarl.models import Architecture
from megarl.models.boxes import Box, Shard
from megarl.models.lora import adapted_layers, layer_key


class Adapters:
    """Freezes the chunks, and gives their targets adapters. Without LoRA it has none, and does nothing.

    Build it before `data_parallel`, so that only the factors get gradient buffers and Adam's state.
    """

    def __init__(
        self, chunks: list[HybridModel], architecture: Architecture, lora: LoraConfig, seed: int
    ) -> None:
        self._adapters: list[Adapter] = []
        layers = adapted_layers(architecture, lora)
        for chunk in chunks if layers else []:
            stored, own = checkpoint_tensors([chunk.requires_grad_(False)]), []
            for module in chunk.modules():
                pieces = stored.get(getattr(module, "weight", None))  # type: ignore[arg-type]
                if pieces and (layer := layers.get(layer_key(pieces[0].key))):
                    own.append(Adapter(module, [each.without_data() for each in pieces], layer, lora, seed))
            chunk.adapters = _AdapterList(own)
            self._adapters += own

    def merge(self) -> None:
        """Bring the layers' weights up to date with the factors."""
        for adapter in self._adapters:
            adapter.merge()

    @contextlib.contextmanager
    def switched_off(self) -> Iterator[None]:
        """Have the layers hold the base model during the block."""
        for adapter in self._adapters:
            adapter.merge(on=False)
        try:
            yield
        finally:
            self.merge()

    def checkpoint_tensors(self) -> CheckpointTensors:
        return {
            factor: pieces for each in self._adapters for factor, pieces in each.checkpoint_tensors().items()
        }

    def shards(self) -> list[Shard]:
        """Live views of the factors, as boxes of the tensors that a checkpoint has. Replicas are left out."""
        pieces = (piece for pieces in self.checkpoint_tensors().values() for piece in pieces)
        return [_shard(piece) for piece in pieces if is_main_replica(piece.replica_id)]


class _AdapterList(torch.nn.ModuleList):
    def sharded_state_dict(self, *unused: object, **more: object) -> dict[str, object]:
        return {}  # the factors are not among the model's weights


def _shard(piece: ShardedTensor) -> Shard:
    view = piece.data[(None,) * piece.prepend_axis_num]
    return Shard(Box(piece.key, tuple(piece.global_offset), tuple(view.shape)), view)
