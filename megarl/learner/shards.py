"""This rank's weights as boxes of Hugging Face tensors, found through Megatron's checkpoint keys."""

from collections.abc import Iterator
from dataclasses import replace

from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.models.hybrid.hybrid_model import HybridModel
from torch import Tensor

from megarl.errors import MegarlError
from megarl.models import Architecture, TensorLayout
from megarl.models.boxes import Shard

type CheckpointTensors = dict[Tensor, list[ShardedTensor]]


def checkpoint_tensors(chunks: list[HybridModel]) -> CheckpointTensors:
    """Map each weight and persistent buffer to the views of it that a Megatron checkpoint stores.

    Most have one. A gated MLP's first matrix has two, since its halves lie apart in the global tensor. A
    delta net's or Mamba's input projection has one for each of its sections, under a key of its own.
    """
    metadata = {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "singleton_local_shards": False,
    }
    tensors = {}
    for chunk in chunks:
        for entry in chunk.sharded_state_dict(metadata=metadata).values():
            if isinstance(entry, ShardedTensor):
                tensors[entry.data] = [replace(entry, data=entry.data.detach())]
            elif isinstance(entry, ShardedTensorFactory):
                tensors[entry.data] = replace(entry, data=entry.data.detach()).build()
    return tensors


def weight_shards(chunks: list[HybridModel], architecture: Architecture) -> list[Shard]:
    """This rank's weights as shards: live views, in a fixed order.

    Replicated weights are included, and the rows that pad the vocabulary are not.
    """
    return [
        shard
        for pieces in checkpoint_tensors(chunks).values()
        for piece in pieces
        for shard in _layout(piece, architecture).cut(piece.global_offset, piece.data)
    ]


def names_by_tensor(
    chunks: list[HybridModel], architecture: Architecture
) -> Iterator[tuple[Tensor, set[str]]]:
    """Yield each local tensor, and the names of the Hugging Face tensors in it, on this rank or another."""
    for tensor, pieces in checkpoint_tensors(chunks).items():
        yield tensor, {part.box.name for piece in pieces for part in _layout(piece, architecture).parts}


def _layout(piece: ShardedTensor, architecture: Architecture) -> TensorLayout:
    if piece.key not in architecture.megatron_tensors:
        raise MegarlError(f"Megatron built the tensor {piece.key}, which {architecture.family} does not have")
    return architecture.megatron_tensors[piece.key]
