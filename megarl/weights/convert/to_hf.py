"""Writing safetensors files."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from megarl.boxes import Box, Shard
from megarl.weights.convert.buffer import Buffer
from megarl.weights.formats import safetensors
from megarl.weights.formats.safetensors import BUCKETS_PER_FILE, ITEMSIZE, Entry
from megarl.weights.packing import raw_bytes
from megarl.weights.plan import split
from megarl.weights.stored import StoredWeights


class HuggingFaceFiles:
    kind = "a Hugging Face model"

    def __init__(self, source: StoredWeights, dtypes: dict[str, str], bucket_bytes: int) -> None:
        self._source, self._bucket_bytes, self._buffer = source, bucket_bytes, Buffer()
        entries = [Entry(name, dtypes[name], shape) for name, shape in source.shapes.items()]
        self._files = safetensors.lay_out(entries, BUCKETS_PER_FILE * bucket_bytes)
        self.sizes = {name: sum(entry.nbytes for entry in entries) for name, entries in self._files.items()}

    def write(self, name: str, stream: BinaryIO) -> Iterator[int]:
        stream.write(safetensors.header(self._files[name]))
        for tensor, dtype, shape in self._files[name]:
            for slab in split(Box.whole(tensor, shape), self._bucket_bytes // ITEMSIZE[dtype]):
                values = self._buffer.tensor(slab.shape, dtype)
                self._source.fill([Shard(slab, values)])
                yield stream.write(raw_bytes(values))

    def index(self, folder: Path) -> dict[str, bytes]:
        return safetensors.index_files(self._files)
