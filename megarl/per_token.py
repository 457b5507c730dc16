"""Per-token values that travel by name, from a rollout through the packer to the loss.

Each is an array with an entry for each token, or `Ragged` if a token has a list. Where a token has no value,
the entry is NaN, or the list is empty. Nothing on the way needs to know what the names mean.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The names that megarl itself gives.
KEPT = "kept"  # with top-k or top-p: the ids that the token was sampled from
FULL_LOGPROB = "full_logprob"  # and the server's logprob over the whole vocabulary
TEACHER_LOGPROB = "teacher_logprob"


@dataclass(frozen=True)
class Ragged:
    """A list of integers for each token, end to end. Indexing selects tokens."""

    items: NDArray[np.int32]  # [sum of sizes]
    sizes: NDArray[np.int32]  # [tokens]

    def __getitem__(self, tokens: slice | NDArray[Any]) -> "Ragged":
        sizes, ends = self.sizes[tokens], self._ends[tokens]
        return Ragged(self.items[np.arange(sizes.sum()) + np.repeat(ends - sizes.cumsum(), sizes)], sizes)

    def tolist(self) -> list[list[int]]:
        return [each.tolist() for each in np.split(self.items, self._ends)[:-1]]

    @cached_property
    def _ends(self) -> NDArray[np.int64]:
        return self.sizes.cumsum(dtype=np.int64)


type Column = NDArray[np.float32] | Ragged
type PerToken = dict[str, Column]


def select(values: PerToken, tokens: slice | NDArray[Any]) -> PerToken:
    return {name: column[tokens] for name, column in values.items()}


def concatenate(parts: Sequence[tuple[int, PerToken]]) -> PerToken:
    """Join runs of tokens, each given as its length and its values. A run need not have every name."""
    joined: PerToken = {}
    for name, example in {name: column for _, values in parts for name, column in values.items()}.items():
        columns: list[Any] = [values[name] if name in values else _blank(example, n) for n, values in parts]
        if isinstance(example, Ragged):
            items, sizes = [each.items for each in columns], [each.sizes for each in columns]
            joined[name] = Ragged(np.concatenate(items), np.concatenate(sizes))
        else:
            joined[name] = np.concatenate(columns)
    return joined


def place(length: int, runs: Sequence[tuple[int, int, PerToken]]) -> PerToken:
    """The values of `length` tokens, from those of some runs of them: (start, stop, values), in order."""
    parts, at = [], 0
    for start, stop, values in runs:
        parts += [(start - at, {}), (stop - start, values)]
        at = stop
    return concatenate([*parts, (length - at, {})])


def stored(values: PerToken) -> dict[str, Any]:
    """The values as plain arrays, for a checkpoint."""
    return {
        name: [each.items, each.sizes] if isinstance(each, Ragged) else each for name, each in values.items()
    }


def restored(values: Mapping[str, Any]) -> PerToken:
    return {name: Ragged(*each) if isinstance(each, list) else each for name, each in values.items()}


def _blank(like: Column, length: int) -> Column:
    if isinstance(like, Ragged):
        return Ragged(np.zeros(0, np.int32), np.zeros(length, np.int32))
    return np.full(length, np.nan, np.float32)
