"""Tensor layouts: how one of Megatron's fused tensors is tiled by boxes of Hugging Face tensors.

Megatron keeps the Q, K and V projections in one matrix, with each KV head beside its query heads. With 4
query heads, 2 KV heads and heads of 2 dimensions, `interleaved` gives these parts:

    rows of linear_qkv.weight   0:4      4:6      6:8      8:12     12:14    14:16
    are the box                 q[0:4]   k[0:2]   v[0:2]   q[4:8]   k[2:4]   v[2:4]

The second of two tensor-parallel ranks holds rows 8:16, and `cut` turns its memory into shards of the last
three boxes. So a family's one table serves loading, export, conversion and weight sync.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from megarl.models.boxes import Box, Shard

if TYPE_CHECKING:
    import torch


class Part(NamedTuple):
    """A box of a Hugging Face tensor, and its place in a layout.

    The two may differ by leading dimensions of size 1, as one expert's matrix and a stack of them do.
    """

    box: Box
    at: tuple[int, ...]  # its first element's index in the layout
    transposed: bool = False  # the layout has the box's last two axes in the other order

    @property
    def region(self) -> Box:
        """The box that this part covers, in the layout's coordinates."""
        return Box(self.box.name, self.at, _fitted(self._turned(self.box.shape), len(self.at), fill=1))

    def shard(self, common: Box, view: "torch.Tensor") -> Shard:
        """Turn `view`, which holds the box `common` within `region`, into a shard of the tensor."""
        name, origin, shape = self.box
        offset = tuple(a - b for a, b in zip(common.start, self.at, strict=True))
        offset = _fitted(self._turned(offset), len(shape), fill=0)
        shape = _fitted(self._turned(common.shape), len(shape), fill=1)
        start = tuple(a + b for a, b in zip(origin, offset, strict=True))
        return Shard(Box(name, start, shape), (view.mT if self.transposed else view).view(shape))

    def _turned(self, values: tuple[int, ...]) -> tuple[int, ...]:
        return (*values[:-2], values[-1], values[-2]) if self.transposed else values


def _fitted(values: tuple[int, ...], length: int, *, fill: int) -> tuple[int, ...]:
    """`values` with leading items added or dropped, so that it has this length."""
    return (fill,) * (length - len(values)) + values[max(len(values) - length, 0) :]


@dataclass(frozen=True)
class TensorLayout:
    """A whole tensor as Megatron or a file stores it, and the parts that tile it exactly."""

    shape: tuple[int, ...]
    parts: tuple[Part, ...]  # in the order of `at`
    dtype: str | None = None  # a type of four bytes that it keeps, whatever the model's dtype

    def cut(self, start: Sequence[int], view: "torch.Tensor") -> list[Shard]:
        """Split `view`, the region of this tensor that begins at `start`, into shards of Hugging Face boxes.

        Nothing is copied. The view may lack leading dimensions of size 1. What lies beyond `shape` is
        padding, and is left out.
        """
        view = view[(None,) * (len(self.shape) - view.ndim)]
        held = Box("", tuple(start), tuple(view.shape))
        # Parts are in order along the first axis, so only those from `first` to `last` can overlap.
        first = bisect_right(self.parts, start[0], key=lambda part: part.at[0] + part.region.shape[0])
        last = bisect_right(self.parts, start[0] + view.shape[0] - 1, key=lambda part: part.at[0])
        overlaps = ((part, part.region.overlap(held)) for part in self.parts[first:last])
        return [part.shard(common, view[common.within(held)]) for part, common in overlaps if common]


def whole(name: str, *shape: int, dtype: str | None = None) -> TensorLayout:
    """The layout of a tensor that is one Hugging Face tensor, unchanged."""
    return TensorLayout(shape, (Part(Box.whole(name, shape), (0,) * len(shape)),), dtype)


def transposed(name: str, *shape: int) -> TensorLayout:
    """The layout, of this `shape`, of a Hugging Face tensor that has the last two axes in the other order.

    Columns that alternate there, as gpt-oss's gate and up do, become rows that alternate. They stay so in
    Megatron's weight, and the layer sorts its output instead: a box for each column would be too many.
    """
    box = Box.whole(name, (*shape[:-2], shape[-1], shape[-2]))
    return TensorLayout(shape, (Part(box, (0,) * len(shape), transposed=True),))


def row_ranges(ranges: Iterable[tuple[str, int, int]], *width: int) -> TensorLayout:
    """The layout of ranges of rows, one after another. Each is (tensor's name, first row, count)."""
    parts, at, zeros = [], 0, (0,) * len(width)
    for name, first, count in ranges:
        parts.append(Part(Box(name, (first, *zeros), (count, *width)), (at, *zeros)))
        at += count
    return TensorLayout((at, *width), tuple(parts))


def interleaved(rows: dict[str, int], *width: int, groups: int = 1) -> TensorLayout:
    """The layout of tensors that take turns along the first axis: `groups` times, `rows[name]` of each."""
    ranges = ((name, group * count, count) for group in range(groups) for name, count in rows.items())
    return row_ranges(ranges, *width)


def sections(
    key: str, name: str, rows: dict[str, int], *width: int, groups: int = 1
) -> dict[str, TensorLayout]:
    """The layouts, by key, of one Hugging Face tensor that Megatron stores as `key.SECTION` for each section.

    `rows` has each section's rows in all. In the Hugging Face tensor the sections take `groups` turns.
    """
    layouts, first, step = {}, 0, sum(rows.values()) // groups
    for section, count in rows.items():
        ranges = ((name, group * step + first, count // groups) for group in range(groups))
        layouts[f"{key}.{section}"] = row_ranges(ranges, *width)
        first += count // groups
    return layouts


def stacked(layouts: Iterable[TensorLayout]) -> TensorLayout:
    """The layout of tensors of one shape, such as experts, stacked along a new first axis."""
    layouts = list(layouts)
    parts = (part._replace(at=(i, *part.at)) for i, layout in enumerate(layouts) for part in layout.parts)
    return TensorLayout((len(layouts), *layouts[0].shape), tuple(parts))


def one_expert(name: str, expert: int, first_row: int, *shape: int) -> TensorLayout:
    """The layout of a matrix that a file stores alone, and that is rows of one expert in the stack `name`."""
    return TensorLayout(shape, (Part(Box(name, (expert, first_row, 0), (1, *shape)), (0, 0)),))
