"""The prefix tree of some sequences: which of their positions need computing only once.

Causal layers give a position the same values in all sequences that agree up to it, in their tokens and in the
routes that are replayed for them. Sorted like the words of a dictionary, sequences are in depth-first order
of their tree, and all that one has in common with any before it, it has in common with the one just before.
So the whole tree is that order and one number for each sequence:

    sequence   shared   rows
    p q a b      0      0 1 2 3
    p q a c      3      0 1 2 4
    p q d        2      0 1 5
"""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DIGESTS_PER_DOUBLING = 16


@dataclass(frozen=True)
class PrefixTree:
    """Sequences in depth-first order. Each list has an item for each sequence, in that order."""

    order: list[int]  # its index among the sequences as they were given
    lengths: list[int]
    shared: list[int]  # how many of its first positions it has in common with the one before

    @classmethod
    def of(cls, tokens: Sequence[NDArray[Any]], routes: Sequence[NDArray[Any]] | None = None) -> "PrefixTree":
        """The tree of sequences with input `tokens`, each [n], and `routes`, each [n, layers, top-k]."""

        @functools.cache
        def common(a: int, b: int) -> int:
            count = _equal_head(tokens[a], tokens[b])
            return count if routes is None else _equal_head(routes[a][:count], routes[b])

        def item(sequence: int, position: int) -> list[int]:
            """What a sequence holds at a position. Past its end that is nothing, which sorts first."""
            arrays = [tokens[sequence]] if routes is None else [tokens[sequence], routes[sequence]]
            return [value for array in arrays for value in array[position : position + 1].ravel().tolist()]

        def compare(a: int, b: int) -> int:
            fork = common(min(a, b), max(a, b))
            left, right = item(a, fork), item(b, fork)
            return (left > right) - (left < right)

        order = sorted(range(len(tokens)), key=functools.cmp_to_key(compare))
        shared = [common(min(pair), max(pair)) for pair in itertools.pairwise(order)]
        return cls(order, [len(tokens[i]) for i in order], [0, *shared][: len(order)])

    def rows(self) -> NDArray[np.int32]:
        """For each position of the ordered sequences, end to end, the number of the row that computes it."""
        rows = np.empty(sum(self.lengths), np.int32)
        start = previous = count = 0
        for length, shared in zip(self.lengths, self.shared, strict=True):
            rows[start : start + shared] = rows[previous : previous + shared]
            rows[start + shared : start + length] = np.arange(count, count + length - shared)
            start, previous, count = start + length, start, count + length - shared
        return rows


def _equal_head(a: NDArray[Any], b: NDArray[Any]) -> int:
    """How many of their first items two arrays agree in."""
    count = min(len(a), len(b))
    differs = a[:count] != b[:count]
    return int(np.unravel_index(differs.argmax(), differs.shape)[0]) if differs.any() else count


def digest_length(number: int) -> int:
    """The length of the prefix that `number` digests vouch for: 0, 16, 17 ... 32, 34 ... 64, 68 and so on."""
    doublings, step = divmod(number - 1, _DIGESTS_PER_DOUBLING)
    return (_DIGESTS_PER_DOUBLING + step) << doublings if number else 0


def prefix_digests(tokens: NDArray[Any], routes: NDArray[Any] | None) -> bytes:
    """Digests of ever longer prefixes of a sequence, 8 bytes each.

    They tell two sequences' common prefix to within 6%, and their number grows with the length's logarithm.
    """
    running, digests = hashlib.sha256(), bytearray()
    for start, stop in itertools.pairwise(map(digest_length, itertools.count())):
        if stop > len(tokens):
            break
        for array in [tokens] if routes is None else [tokens, routes]:
            running.update(array[start:stop].tobytes())
        digests += running.digest()[:8]
    return bytes(digests)
