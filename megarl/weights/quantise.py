"""The learner's shards as an FP8 server holds them: e4m3 codes, and a scale for each block of 128 x 128.

Nothing is gathered, and no codes are kept: a box is encoded when a bucket asks for it. Only the scales are
worked out beforehand. Where the shards of two ranks cut a block, they need the same scale:

    rows 0-71     rank 0   largest 0.3  \\  all-reduce: both encode with 0.5 / 448,
    rows 72-127   rank 1   largest 0.5  /  and rank 0, which holds the block's first element, sends that
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megarl.cluster.peers import Peers
from megarl.models import Architecture
from megarl.models.blocks.block import FP8_BLOCK
from megarl.models.boxes import Box, Shard
from megarl.models.fp8 import Fp8Tensors, scale_name, scale_shape
from megarl.weights.flat import carve
from megarl.weights.plan import split

FP8 = torch.float8_e4m3fn
_LARGEST_CODE = 448.0
_CHUNK = 1 << 22  # elements that are widened to float32 at a time


class Fp8Shard(Shard):
    """A shard whose parts are read as codes. `view` is still the learner's own memory."""

    scales: Shard  # of the blocks that it touches, and perhaps more

    @property
    def dtype(self) -> torch.dtype:
        return FP8

    def part(self, box: Box) -> Tensor:
        codes = Shard(box, self.view.new_empty(box.shape, dtype=FP8))
        for chunk in split(box, _CHUNK):
            values = self.factors(chunk)
            torch.div(Shard.part(self, chunk).detach(), values, out=values)
            codes.part(chunk).copy_(values.clamp_(-_LARGEST_CODE, _LARGEST_CODE))
        return codes.view

    def factors(self, box: Box) -> Tensor:
        """The scale of each element of a box."""
        scales = self.scales.part(blocks_of(box))
        for axis in (-2, -1):
            first, size = box.start[axis] % FP8_BLOCK, box.shape[axis]
            places = torch.arange(first, first + size, device=scales.device) // FP8_BLOCK
            scales = scales.index_select(axis, places)
        return scales


class Quantiser:
    """Stands between `Learner.shards` and the weight sync. Building it and calling it are collective."""

    def __init__(
        self,
        architecture: Architecture,
        quantised: Fp8Tensors,
        shards: Callable[[], list[Shard]],
        ranks: Peers,
        groups: tuple[dist.ProcessGroup, dist.ProcessGroup],
    ) -> None:
        """`groups` are the ranks among which a dense matrix is divided, and those that divide an expert's."""
        self._shards, self._shapes, self._in_experts = shards, architecture.hf_shapes, quantised.names
        boxes = [box for box, _ in shards() if box.name in self._in_experts]
        self._grids = list(dict.fromkeys(map(self._grid, boxes)))
        cut = {self._grid(box) for box in boxes if cuts_a_block(box, self._shapes[box.name])}
        # For each group, the grids of scales that its ranks must agree on, in the same order on each.
        self._shared: list[tuple[dist.ProcessGroup, list[Box]]] = []
        for experts, group in enumerate(groups):
            mine = {grid for grid in cut if self._in_experts[grid.name] == bool(experts)}
            members = dist.get_process_group_ranks(group)
            by_rank = ranks.all_gather((members, mine))
            grids = sorted({grid for others, theirs in by_rank if others == members for grid in theirs})
            if grids and len(members) > 1:
                self._shared.append((group, grids))

    @torch.no_grad()
    def __call__(self) -> list[Shard]:
        """This rank's shards with their scales: the same boxes on every call."""
        shards, served = self._shards(), []
        scales = self._scales(shards)
        for shard in shards:
            if shard.box.name not in self._in_experts:
                served.append(shard)
                continue
            served.append(codes := Fp8Shard(*shard))
            codes.scales = scales[self._grid(shard.box)]
            if (owned := _blocks_begun(shard.box)).numel:  # so that the scales' boxes are equal or disjoint
                served.append(Shard(owned._replace(name=scale_name(owned.name)), codes.scales.part(owned)))
        return served

    def _scales(self, shards: Sequence[Shard]) -> dict[Box, Shard]:
        shared = [grid for _, grids in self._shared for grid in grids]
        grids = list(dict.fromkeys([*shared, *self._grids]))
        flat = shards[0].view.new_zeros(sum(grid.numel for grid in grids), dtype=torch.float32)
        views = carve(flat, [grid.shape for grid in grids])
        largest = {grid: Shard(grid, view) for grid, view in zip(grids, views, strict=True)}
        for shard in shards:
            for chunk in split(shard.box, _CHUNK) if shard.box.name in self._in_experts else ():
                place = largest[self._grid(shard.box)].part(blocks_of(chunk))
                torch.maximum(place, _largest(shard.part(chunk), chunk), out=place)
        self._agree(flat)
        flat.clamp_(min=1e-10)  # a block of zeros needs a scale too
        flat.div_(flat.new_full((), _LARGEST_CODE))  # given a number, a GPU multiplies by its rounded inverse
        return largest

    def _agree(self, largest: Tensor) -> None:
        for group, grids in self._shared:
            size = sum(grid.numel for grid in grids)
            dist.all_reduce(largest[:size], dist.ReduceOp.MAX, group)
            largest = largest[size:]

    def _grid(self, box: Box) -> Box:
        """All the blocks of the matrices that a box lies in. A stack of experts has several."""
        return Box(
            box.name, (*box.start[:-2], 0, 0), box.shape[:-2] + scale_shape(self._shapes[box.name][-2:])
        )


def blocks_of(box: Box) -> Box:
    """The blocks that a box touches."""
    return _in_blocks(box, [at // FP8_BLOCK for at in box.start[-2:]])


def cuts_a_block(box: Box, whole: tuple[int, ...]) -> bool:
    spans = zip(box.start[-2:], box.shape[-2:], whole[-2:], strict=True)
    return any(at % FP8_BLOCK or ((at + n) % FP8_BLOCK and at + n != size) for at, n, size in spans)


def _blocks_begun(box: Box) -> Box:
    """The blocks whose first element is in a box."""
    return _in_blocks(box, [math.ceil(at / FP8_BLOCK) for at in box.start[-2:]])


def _in_blocks(box: Box, first: list[int]) -> Box:
    spans = zip(box.start[-2:], box.shape[-2:], first, strict=True)
    counts = (math.ceil((at + n) / FP8_BLOCK) - begin for at, n, begin in spans)
    return Box(box.name, (*box.start[:-2], *first), (*box.shape[:-2], *counts))


def _largest(view: Tensor, box: Box) -> Tensor:
    """The largest magnitude that a box has in each block that it touches."""
    top, left = (at % FP8_BLOCK for at in box.start[-2:])
    bottom, right = -(top + box.shape[-2]) % FP8_BLOCK, -(left + box.shape[-1]) % FP8_BLOCK
    padded = F.pad(view.abs(), (left, right, top, bottom))
    return padded.unflatten(-1, (-1, FP8_BLOCK)).unflatten(-3, (-1, FP8_BLOCK)).amax((-3, -1)).float()
