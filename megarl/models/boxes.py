"""Boxes: rectangular parts of Hugging Face tensors, in which every holder of weights says what it has.

A learner rank, a server rank and a file each split and fuse the weights in their own way. Once each lists its
memory as boxes, to load, export or sync is to copy where two boxes overlap, and no whole tensor is gathered.
With TP 2 in the learner and TP 4 in a server, and a weight `w` of shape [8, 16]:

    learner rank 1 holds   Box("w", start=(4, 0), shape=(4, 16))   rows 4 to 7
    server rank 3 holds    Box("w", start=(6, 0), shape=(2, 16))   rows 6 and 7
    so it is sent          view[2:4, 0:16] of the learner's memory
"""

import math
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch


class Box(NamedTuple):
    """A rectangular part of the tensor `name`."""

    name: str
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, name: str, shape: tuple[int, ...]) -> "Box":
        return cls(name, (0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box | None":
        """The part that two boxes of one tensor share, or None if they share nothing."""
        start = tuple(map(max, self.start, other.start))
        spans = zip(self.start, self.shape, other.start, other.shape, start, strict=True)
        shape = tuple(min(a + n, b + m) - at for a, n, b, m, at in spans)
        return Box(self.name, start, shape) if all(n > 0 for n in shape) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Where this box lies in an array that holds `outer`."""
        spans = zip(self.start, self.shape, outer.start, strict=True)
        return tuple(slice(at - origin, at - origin + n) for at, n, origin in spans)


class Shard(NamedTuple):
    """A box, and a view of the memory where it lives."""

    box: Box
    view: "torch.Tensor"  # of the box's shape

    @property
    def dtype(self) -> "torch.dtype":
        """The type of its parts."""
        return self.view.dtype

    def part(self, box: Box) -> "torch.Tensor":
        """The view of a smaller box, which lies within this shard's."""
        return self.view[box.within(self.box)]
