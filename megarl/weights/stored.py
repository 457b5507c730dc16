"""Weights on disk as a holder of boxes."""

import io
import json
import math
import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import torch

from megarl.boxes import Box, Shard
from megarl.errors import MegarlError
from megarl.models import Architecture
from megarl.weights.catalog import read_catalog
from megarl.weights.formats.chunks import FLOATS, Chunk
from megarl.weights.plan import Holdings, Planner

_PIECE = 1 << 21  # elements that are mapped at a time, since mapped pages count as resident memory


class _Opened(NamedTuple):
    holdings: Holdings
    shards: list[tuple[Shard, Chunk]]  # a view has no data, but its offset and strides in the chunk


class StoredWeights:
    """Reads any box of a Hugging Face or Megatron folder, and touches no other bytes."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self.catalog = read_catalog(folder, architecture)
        self.shapes = architecture.hf_shapes | self.catalog.untrained
        config = json.loads((folder / "config.json").read_bytes())
        named = config.get("dtype") or config.get("torch_dtype")
        self._dequantised = named if named in FLOATS else "bfloat16"
        self._opened: dict[str, _Opened] = {}
        self._data_offsets: dict[Chunk, int] = {}

    def dtype(self, name: str) -> str:
        key = self.catalog.places[name]
        return self._dequantised if key in self.catalog.scales else self.catalog.tensors[key].dtype

    @torch.no_grad()
    def fill(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            key = self.catalog.places[shard.box.name]
            if key not in self._opened:
                self._opened[key] = self._open(key, shard.box.name)
            opened = self._opened[key]
            for piece in Planner(opened.holdings).pieces(shard.box, _PIECE):
                stored, chunk = opened.shards[piece.source]
                place = stored.part(piece.box)
                values = _mapped(chunk.file, self._data_offset(chunk), place)
                if key in self.catalog.scales:
                    values = values.float().mul_(self._scales(key, place))
                shard.part(piece.box).copy_(values)

    def _open(self, key: str, name: str) -> _Opened:
        tensor, layout = self.catalog.tensors[key], self.catalog.layouts.get(key)
        shards = []
        for chunk in tensor.chunks:
            view = torch.empty(chunk.shape, dtype=getattr(torch, tensor.dtype), device="meta")
            whole = [Shard(Box(name, chunk.start, chunk.shape), view)]
            shards += [(shard, chunk) for shard in (layout.cut(chunk.start, view) if layout else whole)]
        return _Opened(Holdings([[shard.box for shard, _ in shards]]), shards)

    def _data_offset(self, chunk: Chunk) -> int:
        if not self.catalog.megatron:
            return chunk.offset
        if chunk not in self._data_offsets:
            self._data_offsets[chunk] = chunk.offset + _offset_in_archive(chunk)
        return self._data_offsets[chunk]

    def _scales(self, key: str, place: torch.Tensor) -> torch.Tensor:
        """The factor for each element of a piece of an FP8 matrix, or of one matrix in a stack."""
        *_, height, width = self.catalog.tensors[key].shape
        scale, (block_rows, block_columns) = self.catalog.scales[key], self.catalog.block
        blank = torch.empty(scale.shape, dtype=getattr(torch, scale.dtype), device="meta")
        factors = _mapped(scale.chunks[0].file, scale.chunks[0].offset, blank).view(-1, *scale.shape[-2:])
        matrix, rest = divmod(int(place.storage_offset()), height * width)
        row, column = divmod(rest, width)
        rows = torch.arange(row, row + place.shape[-2]) // block_rows
        columns = torch.arange(column, column + place.shape[-1]) // block_columns
        matrices = factors[matrix : matrix + math.prod(place.shape[:-2])]
        return matrices[:, rows][:, :, columns].view(place.shape)


def _mapped(file: Path, offset: int, place: torch.Tensor) -> torch.Tensor:
    """The elements that `place` would view if its storage began at `offset`. Unmapped once it is dropped."""
    count = 1 + sum((size - 1) * stride for size, stride in zip(place.shape, place.stride(), strict=True))
    begin = offset + int(place.storage_offset()) * place.itemsize
    lead = begin % mmap.ALLOCATIONGRANULARITY
    try:
        with file.open("rb") as stream:
            length = lead + count * place.itemsize
            memory = mmap.mmap(stream.fileno(), length, access=mmap.ACCESS_COPY, offset=begin - lead)
    except (OSError, ValueError) as error:
        raise MegarlError(f"cannot read {file}: {error}") from error
    flat = torch.frombuffer(memory, dtype=place.dtype, count=count, offset=lead)
    return flat.as_strided(place.shape, place.stride())


def _offset_in_archive(chunk: Chunk) -> int:
    try:
        with chunk.file.open("rb", buffering=0) as stream:
            window = cast(BinaryIO, _Window(stream, chunk))
            tensor = torch.load(window, map_location="meta", weights_only=True)
        if not tensor.is_contiguous() or tensor.numel() != math.prod(chunk.shape):
            raise ValueError(f"it does not hold a contiguous tensor of the shape {list(chunk.shape)}")
        return tensor.untyped_storage()._checkpoint_offset + tensor.storage_offset() * tensor.itemsize
    except Exception as error:  # a damaged archive can raise almost anything
        reason = str(error).partition("\n")[0]
        raise MegarlError(f"{chunk.file}: the chunk at byte {chunk.offset:,} is damaged: {reason}") from error


class _Window(io.RawIOBase):
    """A chunk's bytes as a file of their own."""

    def __init__(self, stream: io.FileIO, chunk: Chunk) -> None:
        self._stream, self._chunk, self._at = stream, chunk, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._chunk.length)[whence]
        return self._at

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._stream.seek(self._chunk.offset + self._at)
        count = self._stream.readinto(memoryview(buffer)[: max(self._chunk.length - self._at, 0)])
        self._at += count
        return count
