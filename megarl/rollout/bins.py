"""Bin packing for sequences that may share prefixes: which go into each micro-batch of each rank.

A micro-batch costs its *rows*, the positions that it computes: a prefix counts once, however many of its
sequences have it. Take a group `a` with a prompt of 4 and responses of 5, 4 and 3, a group `b` with a prompt
of 2 and responses of 2 and 1, micro-batches of up to 12 rows, and two data-parallel ranks:

    split   a subtree stays whole if it fits, or else repeats its prefix as seldom as it can
                [4+5+3]   [4+4]   [2+2+1]
    fill    largest first, each into the emptiest of as many micro-batches as it takes, the same on each rank
                [4+5+3]   [4+4]   [2+2+1]   []
    deal    fullest first, back and forth
                rank 0: [4+5+3] []    rank 1: [4+4] [2+2+1]
    level   while that shortens the step, the busiest rank hands sequences to the least busy; here it does not

Sharing does not shrink everything. The LM head works on each loss token, even where several have one row, and
tokens, routes and attention's copies of keys come once for each sequence. So each sequence also has a
*footprint*, which it keeps whatever it shares, and a micro-batch's footprints must fit as its rows must.

Without prefix sharing, each sequence is a subtree of its own, and rows are the only limit that binds.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

# A micro-batch's sequences, laid end to end, may be this many times as long as its limit of rows.
POSITIONS_PER_ROW = 8
# A fork counts as a subtree once it is deeper than its parent by this share of the parent, or of the room
# that is left. Responses that begin with the same few words are not worth one more copy of their prompt.
_DEEPER = 0.125
_PIECES_PER_SLOT = 4  # groups are joined only into pieces so small that the ranks can still be balanced
_TOLERANCE = 0.01  # of a rank's mean work: a smaller gain is not worth moving sequences for


@dataclass(frozen=True)
class Bin:
    """Sequences that will be in one micro-batch."""

    members: list[int]  # ascending
    rows: int  # at most so many are computed
    footprint: int


@dataclass(frozen=True)
class Forest:
    """An update's sequences, numbered in depth-first order. Each array is [sequences]."""

    lengths: NDArray[np.int64]
    shared: NDArray[np.int64]  # at least so many positions are in common with the sequence before
    loss_tokens: NDArray[np.int64]
    group: NDArray[np.int64]

    @cached_property
    def footprints(self) -> NDArray[np.int64]:
        """The least that each sequence takes of a micro-batch, in rows."""
        return np.maximum(self.loss_tokens, -(-self.lengths // POSITIONS_PER_ROW))

    def common(self, a: int, b: int) -> int:
        """The length of the prefix of two different sequences, and so of all that lie between them."""
        return int(self.shared[min(a, b) + 1 : max(a, b) + 1].min())

    def new_rows(self, members: Sequence[int]) -> NDArray[np.int64]:
        """The rows that each of these ascending sequences adds to those before it."""
        rows = self.lengths[list(members)]
        if len(members) > 1:
            rows[1:] -= np.minimum.reduceat(self.shared[1 : members[-1] + 1], list(members[:-1]))
        return rows

    def bin(self, members: Sequence[int]) -> Bin:
        ordered = sorted(members)
        return Bin(ordered, int(self.new_rows(ordered).sum()), int(self.footprints[ordered].sum()))

    def joined(self, held: Bin, piece: Bin) -> Bin:
        """Two bins as one. It is quicker than `bin`, and counts only what the piece's first member shares."""
        first = piece.members[0]
        place = bisect.bisect(held.members, first)
        neighbours = held.members[max(place - 1, 0) : place + 1]
        saved = max((self.common(first, other) for other in neighbours), default=0)
        rows, footprint = held.rows + piece.rows - saved, held.footprint + piece.footprint
        return Bin(sorted(held.members + piece.members), rows, footprint)


class BinPacker:
    """Divides a forest among `ranks`, into micro-batches of `capacity` rows, `multiple` at a time on each."""

    def __init__(self, forest: Forest, capacity: int, ranks: int, multiple: int) -> None:
        self._forest, self._capacity, self._ranks, self._slots = forest, capacity, ranks, ranks * multiple
        self._distinct = int((forest.lengths - forest.shared).sum())

    def pack(self) -> list[list[Bin]]:
        """Each rank's micro-batches."""
        subtrees = self._subtrees(range(len(self._forest.lengths)), depth=0)
        bins = self._fill([piece for subtree in subtrees for piece in self._split(subtree)])
        bins.sort(key=lambda each: -each.rows)
        # Dealing back and forth gives the ranks similar totals, and similar work before each collective.
        rounds = [
            dealt[::-1] if number % 2 else dealt
            for number, dealt in enumerate(itertools.batched(bins, self._ranks))
        ]
        by_rank = [list(held) for held in zip(*rounds, strict=True)]
        while self._level(by_rank):
            pass
        return by_rank

    def _subtrees(self, span: range, depth: float) -> list[range]:
        """Cut a run of sequences wherever two neighbours have no more than `depth` positions in common."""
        cuts = np.flatnonzero(self._forest.shared[span.start + 1 : span.stop] <= depth) + span.start + 1
        bounds = [span.start, *cuts.tolist(), span.stop] if span else []
        return [range(*pair) for pair in itertools.pairwise(bounds)]

    def _split(self, span: range) -> list[Bin]:
        """Divide a subtree into few pieces that each fit a micro-batch, by best-fit decreasing."""
        forest, limit = self._forest, self._capacity
        whole = forest.bin(span)
        if len(span) == 1:
            return [whole]
        trunk = forest.common(span[0], span[-1])
        if forest.group[span[0]] != forest.group[span[-1]]:
            limit = min(limit, trunk + self._distinct // (_PIECES_PER_SLOT * self._slots))
        if self._fits(whole, limit):
            return [whole]
        depth = trunk + min(trunk, limit - trunk) * _DEEPER
        parts = [part for subtree in self._subtrees(span, depth) for part in self._split(subtree)]
        pieces: list[Bin] = []  # the emptiest first
        for part in sorted(parts, key=lambda each: -each.rows):
            with_room = bisect.bisect(pieces, limit + trunk - part.rows, key=lambda each: each.rows)
            spare = self._capacity - part.footprint
            best = next((n for n in reversed(range(with_room)) if pieces[n].footprint <= spare), None)
            piece = part if best is None else forest.joined(pieces.pop(best), part)
            bisect.insort(pieces, piece, key=lambda each: each.rows)
        return pieces

    def _fill(self, pieces: list[Bin]) -> list[Bin]:
        """Put the pieces into evenly filled bins, as many for each slot."""
        largest_first = sorted(pieces, key=lambda each: -each.rows)
        count = math.ceil(max(1, self._distinct, int(self._forest.footprints.sum())) / self._capacity)
        while True:
            count += -count % self._slots
            bins = [Bin([], 0, 0)] * count
            emptiest = [(0, number) for number in range(count)]  # a heap of (rows, bin)
            for piece in largest_first:
                number = emptiest[0][1]
                if self._fits(both := self._forest.joined(bins[number], piece), self._capacity):
                    bins[number] = both
                    heapq.heapreplace(emptiest, (both.rows, number))
                else:
                    heapq.heappush(emptiest, (piece.rows, len(bins)))
                    bins.append(piece)
            if len(bins) == count:
                return [self._forest.bin(each.members) for each in bins]
            count = len(bins)  # bins were added on the way; start over, or those would stay nearly empty

    def _level(self, by_rank: list[list[Bin]]) -> bool:
        """Move the end of a bin from the busiest rank to the least busy. False if none is worth it."""
        forest, loads = self._forest, [sum(each.rows for each in held) for held in by_rank]
        givers, takers = by_rank[loads.index(max(loads))], by_rank[loads.index(min(loads))]
        gap, least_gain = max(loads) - min(loads), _TOLERANCE * sum(loads) / len(loads)
        if gap <= 2 * least_gain:
            return False
        to = min(range(len(takers)), key=lambda number: takers[number].rows)
        moves = [(*self._best_cut(giver, takers[to], gap), n) for n, giver in enumerate(givers) if giver.rows]
        gain, cut, source = max(moves)
        if gain <= least_gain:
            return False
        members = givers[source].members
        givers[source], takers[to] = forest.bin(members[:cut]), forest.bin(takers[to].members + members[cut:])
        return True

    def _best_cut(self, giver: Bin, taker: Bin, gap: int) -> tuple[int, int]:
        """The best move between ranks `gap` rows apart: the rows that it gains, and its first member."""
        forest = self._forest
        new, lengths = forest.new_rows(giver.members), forest.lengths[giver.members]
        # Of each member and all after it, which is what a cut before that member moves.
        freed, footprint = (each[::-1].cumsum()[::-1] for each in (new, forest.footprints[giver.members]))
        added = freed + lengths - new  # the prefix at the cut is then computed on both ranks
        if taker.members:
            both = giver.members + taker.members
            added -= forest.common(min(both), max(both))
        fits = np.maximum(taker.rows + added, taker.footprint + footprint) <= self._capacity
        gains = np.minimum(freed, gap - added) * fits
        return int(gains.max()), int(gains.argmax())

    def _fits(self, candidate: Bin, rows: int) -> bool:
        return candidate.rows <= rows and candidate.footprint <= self._capacity
