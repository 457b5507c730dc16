"""Loading weights from safetensors or a Megatron checkpoint, into any parallel layout.

The files are one more holder of boxes, so each rank reads just the bytes of its own shards.
"""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from megarl.cluster.peers import Peers
from megarl.errors import MegarlError
from megarl.models import Architecture
from megarl.models.boxes import Box, Shard
from megarl.weights.catalog import read_catalog
from megarl.weights.dequantise import fp8_factors, read_mxfp4
from megarl.weights.elements import map_elements, read_into
from megarl.weights.flat import dtype_name
from megarl.weights.formats.chunks import Chunk
from megarl.weights.formats.integrity import check_chunk, check_chunks_together
from megarl.weights.formats.torch_dist import data_offset
from megarl.weights.plan import Holdings, Planner

_PIECE = 1 << 21  # the most elements to map at a time, since mapped pages count as resident memory
_COMPARED_ROWS = 256  # of a tied LM head, with the embedding


def load_weights(
    folder: Path, architecture: Architecture, shards: Iterable[Shard], ranks: Peers | None = None
) -> None:
    """Fill the shards from safetensors or a torch_dist checkpoint, reading only their boxes.

    A checkpoint's chunks are also checked against their CRCs: by this process as it comes to them, or else
    by all `ranks` together, which must then all call.
    """
    stored = StoredWeights(folder, architecture)
    if ranks:
        stored.check_together(ranks)
    head, embedding = architecture.names.head, architecture.names.embedding
    if architecture.tied and head in stored.shapes and not _head_is_a_copy(stored, head, embedding):
        raise MegarlError(
            f"{folder} has a {head} that differs from its embedding; "
            "set tie_word_embeddings: false in config.json"
        )
    stored.fill(shards)


class _Opened(NamedTuple):
    """The boxes that some stored tensors hold, and where each lies in the files."""

    holdings: Holdings
    # Each view is on the meta device: it has no data, but its offset and strides locate the box in its chunk.
    shards: list[tuple[Shard, str, Chunk]]  # each with its stored name


class StoredWeights:
    """Reads any box of a Hugging Face or Megatron folder, and touches no other chunks."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self.catalog = read_catalog(folder, architecture)
        self.shapes = architecture.hf_shapes | self.catalog.untrained
        # What an export takes from here. A tied LM head is left out: it is the embedding before training.
        head = architecture.names.head
        self.carried = {name: shape for name, shape in self.catalog.untrained.items() if name != head}
        self._opened: dict[tuple[str, ...], _Opened] = {}  # by stored names
        self._data_offsets: dict[Chunk, int] = {}
        self._all_checked = False

    def check_together(self, ranks: Peers) -> None:
        """Divide the CRCs among the ranks, so that none reads a whole chunk for its own slice of it."""
        if self.catalog.megatron:
            tensors = self.catalog.tensors.values()
            check_chunks_together((chunk for tensor in tensors for chunk in tensor.chunks), ranks)
            self._all_checked = True

    def dtype(self, name: str) -> str:
        """A weight's stored type or, if it is quantised, the type that it stands for."""
        catalog = self.catalog
        dtypes = {
            catalog.dequantised if key in catalog.scales else catalog.tensors[key].dtype
            for key in catalog.places[name]
        }
        return dtype_name(functools.reduce(torch.promote_types, (getattr(torch, each) for each in dtypes)))

    @torch.no_grad()
    def fill(self, shards: Iterable[Shard]) -> None:
        """Read each shard's box into its view, converting to the view's type and device."""
        for shard in shards:
            if not shard.box.numel:
                continue
            keys = self.catalog.places[shard.box.name]
            if keys not in self._opened:
                self._opened[keys] = self._open(keys, shard.box.name)
            opened = self._opened[keys]
            for piece in Planner(opened.holdings).pieces(shard.box, _PIECE):
                stored, key, chunk = opened.shards[piece.source]
                if key in self.catalog.mxfp4:
                    values = read_mxfp4(self.catalog.mxfp4[key], piece.box)
                    _copy(values, shard.part(piece.box), f"{chunk.file}: {key}")
                else:
                    self._read(key, chunk, stored.part(piece.box), shard.part(piece.box))

    def _read(self, key: str, chunk: Chunk, place: torch.Tensor, target: torch.Tensor) -> None:
        """Copy into `target` the elements of `chunk` that the meta tensor `place` views."""
        catalog, offset = self.catalog, self._data_offset(chunk, place.itemsize)
        if target.is_cpu and target.dtype == place.dtype and target.is_contiguous() and place.is_contiguous():
            read_into(target, chunk.file, offset + int(place.storage_offset()) * place.itemsize)
            return
        values = map_elements(chunk.file, offset, place)
        if key in catalog.scales:
            factors = fp8_factors(catalog.tensors[key], catalog.scales[key], catalog.block, place)
            values = values.float().mul_(factors)
        _copy(values, target, f"{chunk.file}: {key}")

    def _open(self, keys: tuple[str, ...], name: str) -> _Opened:
        shards = []
        for key in keys:
            tensor, layout = self.catalog.tensors[key], self.catalog.layouts.get(key)
            for chunk in tensor.chunks:
                view = torch.empty(chunk.shape, dtype=getattr(torch, tensor.dtype), device="meta")
                whole = [Shard(Box(name, chunk.start, chunk.shape), view)]
                held = layout.cut(chunk.start, view) if layout else whole
                shards += [(shard, key, chunk) for shard in held]
        return _Opened(Holdings([[shard.box for shard, *_ in shards]]), shards)

    def _data_offset(self, chunk: Chunk, itemsize: int) -> int:
        if not self.catalog.megatron:
            return chunk.offset
        if chunk not in self._data_offsets:
            if not self._all_checked:
                check_chunk(chunk)
            self._data_offsets[chunk] = data_offset(chunk, itemsize)
        return self._data_offsets[chunk]


def _copy(values: torch.Tensor, target: torch.Tensor, name: str) -> None:
    _check_fits(values, target.dtype, name)
    target.copy_(values)


def _check_fits(values: torch.Tensor, dtype: torch.dtype, name: str) -> None:
    """Raise if a cast to `dtype` would make a finite value infinite."""
    if not values.is_floating_point() or torch.finfo(values.dtype).max <= (most := torch.finfo(dtype).max):
        return
    if -most <= float(values.amin()) and float(values.amax()) <= most:
        return
    # A value just past the largest may round down to it, and one that is not finite stays what it was.
    lost = values[values.isfinite() & values.to(dtype).isinf()]
    if len(lost):
        raise MegarlError(
            f"{name} holds {float(lost[0]):g}, and the largest {dtype_name(dtype)} is {most:g}; "
            "choose a type with a wider range"
        )


def _head_is_a_copy(stored: StoredWeights, head: str, embedding: str) -> bool:
    """Whether the stored LM head equals the embedding.

    The first rows are enough to tell, as training the two apart changes every row of the head.
    """
    if (shape := stored.shapes[head]) != stored.shapes[embedding]:
        return False
    shape = (min(shape[0], _COMPARED_ROWS), shape[1])
    both = [Shard(Box.whole(name, shape), torch.empty(shape)) for name in (head, embedding)]
    stored.fill(both)
    return torch.equal(both[0].view, both[1].view)
