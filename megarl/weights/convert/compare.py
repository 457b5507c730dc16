"""Comparing a conversion's result with its source."""

from collections.abc import Iterator

import torch

from megarl.boxes import Box, Shard
from megarl.errors import MegarlError
from megarl.weights.convert.buffer import Buffer
from megarl.weights.formats.safetensors import ITEMSIZE
from megarl.weights.plan import some, split
from megarl.weights.stored import StoredWeights


def compare(source: StoredWeights, result: StoredWeights, bucket_bytes: int) -> Iterator[int]:
    """Bit for bit, with the source cast to the result's types. Yields the bytes as they are compared."""
    if differing := sorted({name for name, _ in source.shapes.items() ^ result.shapes.items()}):
        raise MegarlError(f"the result and the source do not both hold {some(differing)} in one shape")
    buffers = Buffer(), Buffer()
    for name, shape in source.shapes.items():
        dtype = result.dtype(name)
        for slab in split(Box.whole(name, shape), bucket_bytes // 2 // ITEMSIZE[dtype]):
            expected, found = (buffer.tensor(slab.shape, dtype) for buffer in buffers)
            source.fill([Shard(slab, expected)])
            result.fill([Shard(slab, found)])
            if not torch.equal(expected.view(-1).view(torch.uint8), found.view(-1).view(torch.uint8)):
                raise MegarlError(f"{name} differs between the result and the source")
            yield found.nbytes
