"""This rank's weights as boxes of Hugging Face tensors, found through Megatron's checkpoint keys."""

from collections.abc import Iterator
from typing import Any

from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.models.hybrid.hybrid_model import HybridModel
from torch import Tensor

from megarl.boxes import Shard
from megarl.errors import MegarlError
from megarl.models import Architecture, Layout


def sharded_state(chunks: list[HybridModel]) -> dict[str, dict[str, Any]]:
    """Each chunk's weights and persistent buffers, without the objects that modules keep beside them."""
    metadata = {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "singleton_local_shards": False,
    }
    return {
        f"chunk{index}": {
            name: entry
            for name, entry in chunk.sharded_state_dict(metadata=metadata).items()
            if isinstance(entry, ShardedTensor | ShardedTensorFactory)
        }
        for index, chunk in enumerate(chunks)
    }


def weight_shards(chunks: list[HybridModel], architecture: Architecture) -> list[Shard]:
    """Live views, in a fixed order. Replicas are included, and the vocabulary's padding is not."""
    return [shard for entry, layout in _entries(chunks, architecture) for shard in _cut(entry, layout)]


def names_by_tensor(
    chunks: list[HybridModel], architecture: Architecture
) -> Iterator[tuple[Tensor, set[str]]]:
    """Each local tensor, and the Hugging Face tensors that are fused with it on some rank."""
    for entry, layout in _entries(chunks, architecture):
        yield entry.data, {part.box.name for part in layout.parts}


def _cut(entry: ShardedTensor | ShardedTensorFactory, layout: Layout) -> list[Shard]:
    data = entry.data.detach()
    if isinstance(entry, ShardedTensor):
        return layout.cut(entry.global_offset, data)
    # A gated MLP's first matrix, whose halves lie apart in the global tensor.
    halves = entry.build_fn(entry.key, data, entry.replica_id, None)
    return [shard for half in halves for shard in layout.cut(half.global_offset, half.data)]


def _entries(chunks: list[HybridModel], architecture: Architecture) -> Iterator[tuple[Any, Layout]]:
    for state in sharded_state(chunks).values():
        for entry in state.values():
            if entry.key not in architecture.megatron_tensors:
                raise MegarlError(
                    f"Megatron built the tensor {entry.key}, which {architecture.family} does not have"
                )
            yield entry, architecture.megatron_tensors[entry.key]
