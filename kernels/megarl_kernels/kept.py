"""Kept sets: the ids that top-k or top-p sampling left for each token, and the softmax over only those.

A set is a few ids out of a whole row of logits, so this is indexing and not a pass over memory. Both back
ends share it. The sets are ragged, and stay so:

    sizes  [2, 0, 3]            row 0 kept ids 7 and 9, and row 2 kept 1, 4 and 7.
    ids    [7, 9, 1, 4, 7]      Row 1 has no set: it was sampled from the whole vocabulary.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from megarl_kernels.softmax import NO_PEAK

KeptSets = tuple[Tensor, Tensor]  # ids [N] and sizes [T], both on the CPU


@dataclass(frozen=True)
class KeptShard:
    """The M kept ids that lie in this rank's shard of the vocabulary, row after row."""

    rows: Tensor  # int64 [M]
    columns: Tensor  # int64 [M]
    starts: Tensor  # int64 [T + 1]: where each row's ids begin
    host_starts: Tensor  # the same on the CPU, so that cutting out a chunk does not wait for a GPU
    untruncated: Tensor  # bool [T]: the rows without a set

    @classmethod
    def of(cls, ids: Tensor, sizes: Tensor, first_id: int, width: int) -> "KeptShard":
        """Select the ids from `first_id` to `first_id + width`, on their device."""
        rows, columns = torch.repeat_interleave(sizes.long(), output_size=len(ids)), ids.long() - first_id
        mine = (columns >= 0) & (columns < width)
        if not mine.all():
            rows, columns = rows[mine], columns[mine]
        starts = torch.searchsorted(rows, torch.arange(len(sizes) + 1, device=rows.device))
        return cls(rows, columns, starts, starts.cpu(), sizes == 0)

    def places(self, chunk: slice) -> tuple[Tensor, Tensor]:
        """The rows and columns of a chunk's kept ids in its logits."""
        span = slice(int(self.host_starts[chunk.start]), int(self.host_starts[chunk.stop]))
        return self.rows[span] - chunk.start, self.columns[span]

    def stats(self, chunk: slice, logits: Tensor, whole: Tensor) -> Tensor:
        """This shard's statistics [4, R] over the kept ids, given those over all its ids."""
        rows, columns = self.places(chunk)
        stats = torch.zeros_like(whole)
        stats[0], stats[3] = NO_PEAK, whole[3]
        if len(rows):
            starts = self.starts[chunk.start : chunk.stop + 1] - self.starts[chunk.start]
            kept = logits[rows, columns]
            stats[0] = torch.segment_reduce(kept, "max", offsets=starts, initial=NO_PEAK)
            stats[1] = torch.segment_reduce(kept.sub_(stats[0][rows]).exp_(), "sum", offsets=starts)
        return torch.where(self.untruncated[chunk], whole, stats)

    def gradient(self, chunk: slice, logits: Tensor, targets: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
        """Return the terms [4, R] of the gradient outside the sets, and its values at `places`.

        `terms` [4, 2, R] are those of the whole vocabulary and of the sets. The values are complete, and are
        to be written over the others: at a likely target, 1 - p would cancel badly in half precision.
        """
        (peak, kept_peak), (constant, kept_constant), (slope, _), at_target = terms
        constant = constant + torch.where(self.untruncated[chunk], kept_constant, 0.0)
        outside = torch.stack([peak, constant, slope, at_target.sum(0)])
        rows, columns = self.places(chunk)
        kept = logits[rows, columns]
        shifted = kept - peak[rows]
        values = shifted.exp() * (constant[rows] + slope[rows] * shifted)
        values += (kept - kept_peak[rows]).exp_() * kept_constant[rows]
        values += torch.where(columns == targets[rows], outside[3][rows], 0.0)
        return outside, values
