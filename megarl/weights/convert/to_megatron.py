"""Writing a torch_dist checkpoint. torch's own writer wants all of a rank's tensors in memory at once."""

import functools
import io
import json
import pickle
import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO, cast

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from megarl.models import Architecture
from megarl.models.boxes import Box
from megarl.weights.convert.reader import SlabReader
from megarl.weights.flat import dtype_name
from megarl.weights.formats.safetensors import BUCKETS_PER_FILE, ITEMSIZE, TensorSpec
from megarl.weights.formats.torch_dist import METADATA, UNTRAINED
from megarl.weights.plan import buckets, split
from megarl.weights.stored import StoredWeights

_OBJECTS = "objects.distcp"
_EXPERTS = ".experts."  # in the key of a stack of experts
_SECTION = re.compile(r"(weight|bias)\.\w+$")  # ends a key such as in_proj.weight.query


class MegatronFiles:
    """The `OutputFiles` of a conversion to Megatron: .distcp files and the metadata that indexes them.

    A .distcp file is a series of `torch.save` archives, one for each chunk of a tensor. The bytes of an
    archive around its elements depend only on shape and type, so the elements are streamed between them.
    """

    kind = "a Megatron checkpoint"

    def __init__(
        self, source: StoredWeights, dtypes: dict[str, str], bucket_bytes: int, architecture: Architecture
    ) -> None:
        self._reader, self._layouts = SlabReader(source, bucket_bytes), architecture.megatron_tensors
        self._tensors: dict[str, TensorSpec] = {}
        for key, layout in self._layouts.items():
            kinds = {getattr(torch, dtypes[part.box.name]) for part in layout.parts}
            widest = dtype_name(functools.reduce(torch.promote_types, kinds))
            self._tensors[key] = TensorSpec(key, widest, layout.shape)
        for name, shape in source.catalog.untrained.items():
            self._tensors[UNTRAINED + name] = TensorSpec(UNTRAINED + name, dtypes[name], shape)
        chunks = (chunk for entry in self._tensors.values() for chunk in _chunks(entry, bucket_bytes))
        groups = buckets(chunks, self._nbytes, BUCKETS_PER_FILE * bucket_bytes)
        self._files = {f"__{number}_0.distcp": group for number, group in enumerate(groups)}
        self.sizes = {name: sum(map(self._nbytes, group)) for name, group in self._files.items()}

    def write(self, name: str, stream: BinaryIO) -> Iterator[int]:
        for chunk in self._files[name]:
            dtype, layout = self._tensors[chunk.name].dtype, self._layouts.get(chunk.name)
            before, after = _archive(chunk.shape, dtype)
            stream.write(before)
            box = chunk._replace(name=chunk.name.removeprefix(UNTRAINED))
            crc = 0
            for slab in self._reader.read(box, dtype, layout):
                crc = zlib.crc32(slab, crc)
                yield stream.write(slab)
            stream.write(_with_crc(after, crc) if chunk.numel else after)

    def index(self) -> dict[str, bytes]:
        tensors = {
            key: dcp.TensorStorageMetadata(dcp.TensorProperties(getattr(torch, dtype)), torch.Size(shape), [])
            for key, dtype, shape in self._tensors.values()
        }
        places = {}
        for name, chunks in self._files.items():
            offset = 0
            for chunk in chunks:
                key, start, shape = chunk
                length = self._nbytes(chunk) + sum(map(len, _archive(shape, self._tensors[key].dtype)))
                places[dcp.MetadataIndex(key, start)] = _StorageInfo(name, offset, length)
                tensors[key].chunks.append(dcp.ChunkStorageMetadata(torch.Size(start), torch.Size(shape)))
                offset += length
        # Megatron also asks for the state that is common to all ranks, and for each module's extra state.
        common, empty = _saved([{}]), _saved([None])
        objects = {"common_state/shard_0_1": _StorageInfo(_OBJECTS, 0, len(common))}
        objects |= dict.fromkeys(self._extra_states(), _StorageInfo(_OBJECTS, len(common), len(empty)))
        places |= {dcp.MetadataIndex(key): place for key, place in objects.items()}
        entries = {**tensors, **dict.fromkeys(objects, dcp.BytesStorageMetadata())}
        return {
            _OBJECTS: common + empty,
            METADATA: pickle.dumps(dcp.Metadata(entries, storage_data=places)),  # type: ignore[arg-type]
            "metadata.json": json.dumps(
                {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
            ).encode(),
        }

    def _extra_states(self) -> Iterator[str]:
        """The keys of the modules' `_extra_state`, which Megatron's loader expects to find.

        Which modules have one depends on the layer spec, so this names all that might.
        """
        yield "output_layer._extra_state/shard_0_1"
        for key, layout in self._layouts.items():
            module = _SECTION.sub(r"\1", key).rpartition(".")[0]
            count = layout.shape[0] if _EXPERTS in key else 1
            yield from (f"{module}._extra_state/shard_{expert}_{count}" for expert in range(count))
            if module.endswith(".linear_proj"):
                yield f"{module.removesuffix('linear_proj')}core_attention._extra_state/shard_0_1"

    def _nbytes(self, chunk: Box) -> int:
        return chunk.numel * ITEMSIZE[self._tensors[chunk.name].dtype]


def _chunks(entry: TensorSpec, bucket_bytes: int) -> Iterator[Box]:
    """Cut a tensor into chunks. Megatron reads all of a chunk to use any of it, so experts share none."""
    whole, limit = Box.whole(entry.name, entry.shape), bucket_bytes // ITEMSIZE[entry.dtype]
    if _EXPERTS in entry.name and len(entry.shape) == 3:  # [experts, rows, columns]
        limit = min(limit, entry.shape[1] * entry.shape[2])
    return split(whole, limit)


@functools.cache
def _archive(shape: tuple[int, ...], dtype: str) -> tuple[bytes, bytes]:
    """What `torch.save` writes before and after the elements of such a tensor."""
    recorder = _Recorder()
    with torch.serialization.skip_data():
        torch.save(torch.empty(shape, dtype=getattr(torch, dtype)), cast(BinaryIO, recorder))
    return bytes(recorder.before), bytes(recorder.after)


def _with_crc(after: bytes, crc: int) -> bytearray:
    """The end of an archive, with the elements' CRC in both places where the zip format keeps it."""
    patched = bytearray(after)
    entry = after.rindex(b"PK\x01\x02", 0, after.rindex(b"/data/0"))  # the elements' in the directory
    for at in (4, entry + 16):  # the first is in the descriptor that follows the elements
        patched[at : at + 4] = crc.to_bytes(4, "little")
    return patched


class _Recorder:
    """A fake file that keeps what `torch.save` writes before and after its one seek past the elements."""

    def __init__(self) -> None:
        self.before, self.after = bytearray(), bytearray()
        self.write = self.before.extend

    def seek(self, *_: int) -> None:
        self.write = self.after.extend

    def flush(self) -> None:
        pass


def _saved(value: object) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()
