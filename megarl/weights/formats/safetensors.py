"""Headers and indexes of safetensors files.

The safetensors library is not used: it writes only tensors that are all in memory, and it does not tell
where in a file a tensor lies.
"""

import json
import math
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from megarl.errors import MegarlError
from megarl.weights.formats.chunks import FP8, POWER_OF_TWO, Chunk, StoredTensor, check_length, checked_size
from megarl.weights.plan import buckets

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
BUCKETS_PER_FILE = 16
_LONGEST_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "BF16": ("bfloat16", 2),
    "F16": ("float16", 2),
    "F8_E4M3": (FP8, 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": (POWER_OF_TWO, 1),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "I16": ("int16", 2),
    "I8": ("int8", 1),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}
_CODES = {dtype: code for code, (dtype, _) in _DTYPES.items()}
ITEMSIZE = dict(_DTYPES.values())


class TensorSpec(NamedTuple):
    """A tensor without its data. The order of the fields is part of the sync protocol."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]


def read_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Find every tensor of a folder from its index and its files' headers."""
    index = _read_index(folder / INDEX) if (folder / INDEX).exists() else {}
    tensors: dict[str, StoredTensor] = {}
    for file in sorted(set(index.values())) or _files_without_index(folder):
        for name, tensor in _read_header(folder / file).items():
            if name in tensors:
                raise MegarlError(f"{name} is in both {tensors[name].chunks[0].file} and {folder / file}")
            tensors[name] = tensor
    if absent := index.keys() - tensors.keys():
        name = min(absent)
        raise MegarlError(f"{folder / index[name]} lacks {name}, which {INDEX} lists")
    return tensors


def lay_out(entries: list[TensorSpec], file_bytes: int) -> dict[str, list[TensorSpec]]:
    """Divide tensors among files. Within a file the widest types come first, so that all are aligned."""
    groups = buckets(entries, lambda entry: entry.nbytes, file_bytes)
    names = [f"model-{i + 1:05d}-of-{len(groups):05d}.safetensors" for i in range(len(groups))]
    return {
        name: sorted(group, key=lambda entry: -ITEMSIZE[entry.dtype])
        for name, group in zip(names if len(names) > 1 else [SINGLE], groups, strict=True)
    }


def header(entries: list[TensorSpec]) -> bytes:
    """The header of a file in which these tensors' bytes follow in order."""
    fields: dict[str, object] = {"__metadata__": {"format": "pt"}}
    at = 0
    for entry in entries:
        span = [at, at + entry.nbytes]
        fields[entry.name] = {"dtype": _CODES[entry.dtype], "shape": entry.shape, "data_offsets": span}
        at += entry.nbytes
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # so that the data is aligned
    return struct.pack("<Q", len(text)) + text


def index_files(files: Mapping[str, list[TensorSpec]]) -> dict[str, bytes]:
    """The index file as {name: content}. A model in a single file has none."""
    if len(files) == 1:
        return {}
    total = sum(entry.nbytes for entries in files.values() for entry in entries)
    places = {entry.name: file for file, entries in files.items() for entry in entries}
    return {INDEX: json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2).encode()}


def _read_index(file: Path) -> dict[str, str]:
    checked_size(file)
    try:
        places = dict(json.loads(file.read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise MegarlError(f"{file} is not a safetensors index: {error!r}") from error
    for name, place in places.items():
        if not isinstance(place, str) or Path(place).is_absolute() or ".." in Path(place).parts:
            raise MegarlError(f"{file} puts {name} in {place!r}, which is not a file in its folder")
    return places


def _files_without_index(folder: Path) -> list[str]:
    """The weight files that a folder's names call for, so that a missing one is noticed."""
    names = sorted(file.name for file in folder.iterdir())
    if SINGLE in names:
        return [SINGLE]
    for name in names:
        if shard := re.fullmatch(r"model-(\d+)-of-(\d{1,6})\.safetensors", name):
            numbers = range(1, int(shard[2]) + 1)
            return [f"model-{i:0{len(shard[1])}d}-of-{shard[2]}.safetensors" for i in numbers]
    for name in names:
        if re.fullmatch(r"(pytorch_model|model|consolidated).*\.(bin|pt|pth)", name):
            raise MegarlError(
                f"{folder / name} holds pickled weights, which can run code when they are loaded; "
                "if you trust them, save them as safetensors with transformers' `save_pretrained`"
            )
    raise MegarlError(f"{folder} holds no weights: no {SINGLE}, {INDEX} or torch_dist checkpoint")


def _read_header(file: Path) -> dict[str, StoredTensor]:
    size = checked_size(file)
    check_length(file, size, 8)
    with file.open("rb") as stream:
        (length,) = struct.unpack("<Q", stream.read(8))
        if length > _LONGEST_HEADER:
            raise MegarlError(f"{file} is not a safetensors file")
        check_length(file, size, 8 + length)
        text = stream.read(length)
    try:
        fields = {name: field for name, field in json.loads(text).items() if name != "__metadata__"}
        tensors = {name: _tensor(name, field, file, 8 + length) for name, field in fields.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise MegarlError(f"{file} has a damaged header: {error!r}") from error
    ends = (chunk.offset + chunk.length for tensor in tensors.values() for chunk in tensor.chunks)
    check_length(file, size, max(ends, default=0))
    return tensors


def _tensor(name: str, field: dict, file: Path, data_offset: int) -> StoredTensor:
    if field["dtype"] not in _DTYPES:
        raise MegarlError(f"{file}: {name} has the type {field['dtype']}, which is not supported")
    dtype, itemsize = _DTYPES[field["dtype"]]
    shape, (begin, end) = tuple(field["shape"]), field["data_offsets"]
    sizes_valid = all(type(n) is int and n >= 0 for n in (*shape, begin, end))
    if not sizes_valid or end - begin != math.prod(shape) * itemsize:
        raise MegarlError(f"{file} has a damaged header: the bytes of {name} do not fit its shape")
    chunk = Chunk((0,) * len(shape), shape, file, data_offset + begin, end - begin)
    return StoredTensor(dtype, shape, [chunk])
