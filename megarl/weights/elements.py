"""Getting a stored tensor's elements from its file, and no more of the file than those."""

import mmap
from pathlib import Path

import torch

from megarl.errors import MegarlError
from megarl.weights.flat import raw_bytes
from megarl.weights.formats.chunks import check_length


def map_elements(file: Path, offset: int, place: torch.Tensor) -> torch.Tensor:
    """Map the elements that `place` would view if its storage began at `offset` in the file.

    The memory is unmapped once the result is dropped.
    """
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


def read_into(target: torch.Tensor, file: Path, offset: int) -> None:
    """Fill `target`, which is contiguous and on the CPU, with the bytes from `offset` on."""
    try:
        with file.open("rb") as stream:
            stream.seek(offset)
            count = stream.readinto(raw_bytes(target))
    except OSError as error:
        raise MegarlError(f"cannot read {file}: {error}") from error
    check_length(file, offset + count, offset + target.nbytes)
