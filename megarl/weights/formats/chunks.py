"""What the header of either format says about a stored tensor."""

import io
from pathlib import Path
from typing import BinaryIO, NamedTuple

from megarl.errors import DamagedFile, MegarlError

FLOATS = ("float64", "float32", "bfloat16", "float16")
FP8, POWER_OF_TWO = "float8_e4m3fn", "float8_e8m0fnu"


class Chunk(NamedTuple):
    """A rectangular part of a stored tensor, and the bytes that hold it."""

    start: tuple[int, ...]
    shape: tuple[int, ...]
    file: Path
    offset: int
    length: int


class StoredTensor(NamedTuple):
    """A tensor on disk. In safetensors it is one chunk; in torch_dist it may be many, in many files."""

    dtype: str  # torch's name for it
    shape: tuple[int, ...]
    chunks: list[Chunk]


class ChunkWindow:
    """A chunk's bytes as a file of their own."""

    def __init__(self, stream: BinaryIO, chunk: Chunk) -> None:
        self._stream, self._begin, self._length = stream, chunk.offset, chunk.length

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._stream.tell() - self._begin

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self.tell(), io.SEEK_END: self._length}[whence]
        return self._stream.seek(self._begin + origin + offset) - self._begin

    def read(self, count: int = -1, /) -> bytes:
        left = max(self._length - self.tell(), 0)
        return self._stream.read(left if count < 0 else min(count, left))


def checked_size(file: Path) -> int:
    """Return a file's size. Raises a clear error if it is missing, unreadable or a Git LFS pointer."""
    try:
        with file.open("rb") as stream:
            beginning = stream.read(40)
    except FileNotFoundError:
        raise DamagedFile(f"{file} is missing; the model's download or copy is incomplete") from None
    except OSError as error:
        raise MegarlError(f"cannot read {file}: {error.strerror}") from error
    if beginning.startswith(b"version https://git-lfs"):
        raise MegarlError(f"{file} is a Git LFS pointer, not the file itself; run `git lfs pull` there")
    return file.stat().st_size


def check_length(file: Path, size: int, needed: int) -> None:
    if size < needed:
        raise DamagedFile(f"{file} is truncated: it has {size:,} bytes and needs {needed:,}")
