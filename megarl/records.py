"""The data that passes between roles. Plain arrays, so that every role can read it without torch."""

import enum
import re
import sys
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from megarl.per_token import PerToken

type Metrics = dict[str, float]


def metric_name(text: object) -> str:
    """A user's name for something, as one part of a metric's."""
    return re.sub(r"[^\w.-]", "_", str(text)[:100])


class Reference[T](Protocol):
    """A handle on a T in Ray's object store. The value is freed when the last handle is."""

    def __await__(self) -> Generator[Any, None, T]: ...


@dataclass(frozen=True)
class Trajectory:
    """One sequence of n tokens. Entry i of each [n] array is about token i, and 0 where masked."""

    tokens: NDArray[np.int32]  # [n], prompt and response
    loss_mask: NDArray[np.bool_]  # [n], true where the policy sampled the token
    logprobs: NDArray[np.float32]  # [n], the server's, after temperature
    versions: NDArray[np.int32]  # [n], the policy version that sampled each token
    # [n - 1, MoE layers, top-k], for routing replay: the experts that each token went to as an input.
    routes: NDArray[np.integer[Any]] | None
    text: str
    truncated: bool
    reward: float
    advantage: float = 0.0
    # Index within its episode. An episode that forks has several sequences, listed together from 0.
    branch: int = 0
    values: PerToken = field(default_factory=dict)  # further ones by name, each [n]
    scores: dict[str, float] = field(default_factory=dict)  # the reward's parts, by name


@dataclass(frozen=True)
class Group:
    """The trajectories sampled for one prompt."""

    prompt_id: int | str
    epoch: int
    prompt_text: str
    trajectories: list[Trajectory]

    def episodes(self) -> list[list[Trajectory]]:
        """The trajectories by episode. An episode has one reward, and only an agent's has several."""
        episodes: list[list[Trajectory]] = []
        for trajectory in self.trajectories:
            if not trajectory.branch:
                episodes.append([])
            episodes[-1].append(trajectory)
        return episodes


@dataclass(frozen=True)
class Microbatch:
    """Sequences end to end, without padding, already shifted: position t predicts `targets[t]`.

    It may hold no sequence at all, since every rank must run the same number of micro-batches.
    """

    lengths: NDArray[np.int32]  # [sequences], positions in each; they add up to T
    tokens: NDArray[np.int32]  # [T]
    targets: NDArray[np.int32]  # [T]
    loss_mask: NDArray[np.bool_]  # [T], this and the next three describe the target, not the input
    logprobs: NDArray[np.float32]  # [T]
    advantages: NDArray[np.float32]  # [T]
    staleness: NDArray[np.int32]  # [T], the policy version being trained less the one that sampled it
    routes: NDArray[np.integer[Any]] | None  # [T, this stage's MoE layers, top-k]
    episode_tokens: NDArray[np.int32]  # [sequences], loss tokens in the whole episode that each is part of
    # [T], the row that computes each position, or None without prefix sharing. Rows are numbered as they
    # first occur, which is depth-first order of the sequences' prefix tree. All pipeline stages get the same.
    rows: NDArray[np.int32] | None = None
    values: PerToken = field(default_factory=dict)  # each [T], about the target


@dataclass(frozen=True)
class Update:
    """One rank's micro-batches for one optimizer update, with counts over all data-parallel ranks."""

    microbatches: list[Microbatch]
    tokens: int  # positions, with or without loss
    loss_tokens: int
    episodes: int


@dataclass(frozen=True)
class Batch:
    """What one data-parallel rank and pipeline stage trains on in one step."""

    updates: list[Update]


@dataclass(frozen=True)
class BatchLayout:
    """How the learner needs a step's sequences to be divided."""

    data_ranks: int
    # For each pipeline stage, its MoE layers as indices into a trajectory's routes, ascending.
    stage_layers: tuple[tuple[int, ...], ...]
    max_tokens: int  # in a micro-batch, once each sequence is padded to `sequence_multiple`
    sequence_multiple: int = 1
    microbatch_multiple: int = 1  # the number of micro-batches in an update is a multiple of this
    updates: int = 1
    share_prefixes: bool = False  # positions that a micro-batch's sequences have in common are computed once


@dataclass(frozen=True)
class ServerCapacity:
    """What a running server holds at once, and how it schedules."""

    tokens: int = sys.maxsize  # in each of its KV caches
    requests: int = sys.maxsize  # running on each cache
    caches: int = 1  # with DP attention, one for each of those ranks
    page: int = 1  # tokens; a cache is allocated in whole pages
    shares_prefixes: bool = True
    overlaps: bool = False  # it starts a step before it has taken in the tokens of the step before


@dataclass(frozen=True)
class Endpoint:
    """One incarnation of a running SGLang server. A restart gives an unequal one with the same name."""

    name: str
    url: str
    api_key: str = field(repr=False)
    admin_key: str = field(repr=False)
    incarnation: int = 0
    capacity: ServerCapacity = field(default=ServerCapacity(), compare=False)


@dataclass(frozen=True)
class SyncResult:
    """What came of sending one policy version to some servers."""

    metrics: Metrics
    failed: dict[str, str]  # server's name -> the phase and the reason


@dataclass(frozen=True)
class NeedsWeights:
    """The answer that interrupts a wait for generation: a restarted server cannot serve until a sync."""


class Resident(enum.IntEnum):
    """How much of its state a role holds in GPU memory. Only colocated roles ever hold less than all."""

    NOTHING = 0
    WEIGHTS = 1
    EVERYTHING = 2


class Draw(NamedTuple):
    """One prompt in one epoch. Draws sort in the order in which they were made."""

    epoch: int
    position: int  # in the epoch's shuffled order
    row: int  # in the training data


class DropReason(enum.StrEnum):
    """Why a prompt was drawn and not trained. The values are stored, in checkpoints and `dropped.jsonl`."""

    TOO_LONG = "too long"
    REJECTED = "rejected"  # by the chat template or a server
    REWARD_FAILED = "reward failed"
    EQUAL_REWARDS = "equal rewards"  # dynamic sampling: such a group has no advantage
    FILTERED = "filtered"  # by the user's own function
    RETIRED = "retired"


# The reasons that lie in the prompt itself, so that drawing it again cannot help.
UNUSABLE = (DropReason.TOO_LONG, DropReason.REJECTED)


@dataclass(frozen=True)
class DroppedPrompt:
    """A line of `dropped.jsonl`."""

    prompt_id: int | str
    epoch: int
    reason: DropReason
    detail: str
