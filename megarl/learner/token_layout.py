"""Where a micro-batch's tokens go: the rows that compute them, their padding, and their split among ranks.

Without sharing each token has a row, and sequences lie end to end. Context parallelism (CP) cuts each into
2 x cp chunks, and gives rank r the chunks r and 2 cp - 1 - r: an early one and a late one, which evens out
the work of causal attention. Between attention and MLP blocks, and at the routers, sequence parallelism (SP)
cuts a CP rank's share again, into one contiguous piece for each TP rank. For sequences of 7 and 3 tokens,
cp 2 and tp 2, with a dot for padding:

    token      a0 a1 a2 a3 a4 a5 a6  . b0 b1 b2  .
    source      0  1  2  3  4  5  6 -1  7  8  9 -1
    owner       0  0  1  1  1  1  0  0  0  1  1  0

               TP rank 0   TP rank 1
    CP rank 0  a0 a1 a6     . b0  .
    CP rank 1  a2 a3 a4    a5 b1 b2

With shared prefixes the rows are the nodes of the sequences' prefix tree, in depth-first order, and each
sequence is a path from a root. They are padded once, at the end. For `p q a b`, `p q c` and `x y`:

    row        0  1  2  3  4  5  6           paths   0 1 2 3   0 1 4   5 6
    token      p  q  a  b  c  x  y
    position   0  1  2  3  2  0  1
    end        5  5  4  4  5  7  7           row q attends to row k if k <= q < end[k]

Compressed attention needs a `contiguous` split instead: each CP rank has one run of the rows.

Tokens, replayed routes and targets are all indexed through this one layout, so they stay aligned.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from megarl.config.learner import ParallelConfig
from megarl.errors import MegarlError
from megarl.models.parallel import packed_multiple, sequence_multiple

type Indices = NDArray[np.int64]

_SHORTEST_RUN = 128  # a window, or a pool of tokens, may reach into the rank before, but no further
_CP_IMBALANCE = 1.05  # a tree is cut finer while the busiest CP rank has more than this times the mean work


@dataclass(frozen=True)
class TokenLayout:
    """A micro-batch of T tokens as P rows, before they are split among ranks.

    If the rows do not divide among the ranks, one more sequence follows, all of padding.
    """

    row: Indices  # [T], the row that computes each token
    paths: Indices  # the rows of each sequence, end to end, with its padding
    path_lengths: Indices  # [sequences]
    cp: int
    shared: bool  # the rows are a prefix tree's, and not whole sequences end to end
    contiguous: bool = False

    @classmethod
    def of(
        cls, lengths: NDArray[np.int32], rows: NDArray[np.int32] | None, parallel: ParallelConfig
    ) -> "TokenLayout":
        """Lay out sequences of these unpadded lengths. `rows` are the packer's, or None without sharing."""
        real = lengths.astype(np.int64)
        if rows is None:
            return cls._end_to_end(real, parallel)
        count = int(rows.max(initial=-1)) + 1
        filler = _filler(count, parallel)
        # Where nothing is shared, whole sequences let Transformer Engine use its ring attention.
        if count == len(rows) and len((plain := cls._end_to_end(real, parallel)).paths) <= count + filler:
            return plain
        paths = np.concatenate([rows, np.arange(count, count + filler)], dtype=np.int64)
        tree = cls(rows.astype(np.int64), paths, _with_filler(real, filler), parallel.cp, shared=True)
        # Both sums count each pair of a row and its ancestor, unless a subtree's rows are not adjacent.
        if (tree.end - np.arange(tree.size)).sum() != (tree.position + 1).sum():
            raise MegarlError("a micro-batch's rows are not numbered in depth-first order of its prefix tree")
        return tree

    @classmethod
    def in_runs(cls, lengths: NDArray[np.int32], parallel: ParallelConfig) -> "TokenLayout":
        """Lay out whole sequences for a contiguous split, in which no rank's run is short."""
        plain = cls._end_to_end(lengths.astype(np.int64), parallel)
        missing = max(_SHORTEST_RUN * parallel.cp - plain.size, 0) if parallel.cp > 1 else 0
        padded = _with_filler(plain.path_lengths, missing)
        return cls(plain.row, np.arange(padded.sum()), padded, parallel.cp, shared=False, contiguous=True)

    @classmethod
    def _end_to_end(cls, real: Indices, parallel: ParallelConfig) -> "TokenLayout":
        padded = real + -real % sequence_multiple(parallel)
        lengths = _with_filler(padded, _filler(int(padded.sum()), parallel))
        row = np.repeat(padded.cumsum() - padded, real) + _positions(real)
        return cls(row, np.arange(lengths.sum()), lengths, parallel.cp, shared=False)

    @cached_property
    def size(self) -> int:
        """P, the number of rows."""
        return int(self.paths.max()) + 1

    @cached_property
    def source(self) -> Indices:
        """[P], the index in the micro-batch of a token that each row computes; -1 for padding."""
        source = np.full(self.size, -1)
        source[self.row] = np.arange(len(self.row))
        return source

    @cached_property
    def first_copy(self) -> Indices:
        """[P], where each row first occurs in `paths`. Its ancestors come just before it there."""
        first = np.full(self.size, len(self.paths))
        np.minimum.at(first, self.paths, np.arange(len(self.paths)))
        return first

    @cached_property
    def position(self) -> Indices:
        """[P], each row's position in its sequences."""
        return _positions(self.path_lengths)[self.first_copy]

    @cached_property
    def end(self) -> Indices:
        """[P], the row after each row's last descendant."""
        end, leaves = np.zeros(self.size, np.int64), self.paths[self.path_lengths.cumsum() - 1]
        np.maximum.at(end, self.paths, np.repeat(leaves + 1, self.path_lengths))
        return end

    @cached_property
    def owner(self) -> Indices:
        """[P], the context-parallel rank that holds each row."""
        if self.contiguous:
            return np.arange(self.size) * self.cp // self.size
        return _deal(self.position + 1, self.cp) if self.shared else zigzag(self.path_lengths, self.cp)

    def held_by(self, cp_rank: int) -> Indices:
        """The rows that one context-parallel rank holds, in order: [P / cp]."""
        return np.flatnonzero(self.owner == cp_rank)


def zigzag(lengths: Indices, cp: int) -> Indices:
    """Megatron's split of padded sequences: the CP rank of each of their positions, end to end."""
    return _there_and_back(_positions(lengths) * 2 * cp // np.repeat(lengths, lengths), cp)


def _deal(work: Indices, cp: int) -> Indices:
    """Give each CP rank equally many rows, and about as much `work`: the keys that each row attends to.

    A zigzag does that only where work rises steadily. So equal chunks are sorted by their work first. Few and
    long ones are best, since attention gathers the ancestors of each.
    """
    for chunks_each in (2, 4, 8, 16, 32):
        chunks, (length, left_over) = cp * chunks_each, divmod(len(work) // cp, chunks_each)
        chunk_work = work[: chunks * length].reshape(chunks, length).sum(1)
        turn = (-chunk_work).argsort(kind="stable").argsort()
        owner = np.append(_there_and_back(turn, cp).repeat(length), np.arange(cp).repeat(left_over))
        if np.bincount(owner, work).max() <= _CP_IMBALANCE * work.sum() / cp:
            break
    return owner


def _there_and_back(turn: Indices, cp: int) -> Indices:
    """Whose turn it is, when ranks take turns in the order 0 1 2 2 1 0 0 1 2..."""
    turn = turn % (2 * cp)
    return np.minimum(turn, 2 * cp - 1 - turn)


def _positions(lengths: Indices) -> Indices:
    """0 to n - 1 for each length n, end to end."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def _filler(rows: int, parallel: ParallelConfig) -> int:
    """The rows of padding after which all ranks can have an equal share."""
    multiple = packed_multiple(parallel)
    # An empty micro-batch still runs, on padding, since other ranks wait for this one in collectives.
    return -rows % multiple if rows else multiple


def _with_filler(lengths: Indices, filler: int) -> Indices:
    return np.append(lengths, filler) if filler else lengths
