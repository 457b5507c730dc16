"""The buffer of finished groups that wait for a step. Each is trained on once, and then leaves it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from megarl.records import Draw, Group, Reference
from megarl.rollout.packing import SharedPrefixes


@dataclass(frozen=True)
class Entry:
    """What the controller knows of a finished group. The group itself stays in the object store."""

    draw: Draw
    payload: Reference[Group]
    oldest_version: int  # the policy version that sampled its oldest token
    lengths: list[int]  # of each trajectory, in positions: one fewer than its tokens
    loss_tokens: list[int]  # of each trajectory
    rewards: list[float]  # of each episode
    truncated: int = 0  # how many episodes ran out of tokens
    prefixes: SharedPrefixes | None = None  # for the packer
    scores: Sequence[Mapping[str, float]] = ()  # each episode's parts of the reward


class Buffer(Protocol):
    """Finished groups, in the order in which it prefers to train them. The staleness bound overrides it."""

    def add(self, entry: Entry) -> None: ...

    def remove(self, entry: Entry) -> None: ...

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Entry]:
        """Every entry, the most wanted first."""


class OldestFirst:
    """The default `Buffer`, which prefers the groups that were drawn first."""

    def __init__(self) -> None:
        self._entries: dict[Draw, Entry] = {}

    def add(self, entry: Entry) -> None:
        self._entries[entry.draw] = entry

    def remove(self, entry: Entry) -> None:
        del self._entries[entry.draw]

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return (self._entries[draw] for draw in sorted(self._entries))
