"""Sequence packing: from a step's groups to each rank's micro-batches, with no padding between sequences.

worker       `SharedPrefixes`    as a group is finished, finds what its sequences have in common
controller   `plan_step`         from those sizes alone, says where each sequence goes (see `bins.py`)
worker       `pack`              follows that plan, and concatenates the arrays
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from megarl import per_token
from megarl.records import Batch, BatchLayout, Group, Microbatch, Trajectory, Update
from megarl.rollout.bins import BinPacker, Forest
from megarl.rollout.prefix_tree import PrefixTree, digest_length, prefix_digests

type SequenceIndex = tuple[int, int]  # a group's number in the step, and a trajectory's in the group


@dataclass(frozen=True)
class SharedPrefixes:
    """What a group's sequences have in common, with each other and perhaps with other groups."""

    tree: PrefixTree
    digests: bytes  # of as much of the prompt as all of them share: another group may begin alike

    @classmethod
    def of(cls, group: Group) -> "SharedPrefixes":
        """Compare a group's tokens and routes. The result's size does not grow with theirs."""
        tree, first = tree_of(group.trajectories), group.trajectories[0]
        trunk = min([int(first.loss_mask.argmax()), *tree.shared[1:]])
        return cls(tree, prefix_digests(first.tokens[:trunk], first.routes))

    @classmethod
    def none(cls, lengths: list[int]) -> "SharedPrefixes":
        """For sequences of these lengths that have nothing in common."""
        return cls(PrefixTree(list(range(len(lengths))), lengths, [0] * len(lengths)), b"")


@dataclass(frozen=True)
class GroupSizes:
    """All that the plan needs to know of a group."""

    lengths: list[int]  # of each trajectory, in positions: one fewer than its tokens
    loss_tokens: list[int]  # of each trajectory
    episodes: int
    prefixes: SharedPrefixes | None = None  # None if only the lengths are known, as in `megarl plan`

    @classmethod
    def of(cls, group: Group) -> "GroupSizes":
        lengths = [len(t.tokens) - 1 for t in group.trajectories]
        loss_tokens = [int(t.loss_mask[1:].sum()) for t in group.trajectories]
        return cls(lengths, loss_tokens, len(group.episodes()), SharedPrefixes.of(group))


@dataclass(frozen=True)
class UpdatePlan:
    """One rank's part of one optimizer update. The counts are over all ranks, to normalise the loss."""

    microbatches: list[list[SequenceIndex]]
    tokens: int
    loss_tokens: int
    episodes: int


def plan_step(groups: Sequence[GroupSizes], layout: BatchLayout) -> list[list[UpdatePlan]]:
    """Plan a step, as [data rank][update]. A group is never split between updates."""
    bounds = [len(groups) * i // layout.updates for i in range(layout.updates + 1)]
    by_update = [_plan_update(groups, range(*span), layout) for span in itertools.pairwise(bounds)]
    return [list(updates) for updates in zip(*by_update, strict=True)]


def _plan_update(groups: Sequence[GroupSizes], numbers: range, layout: BatchLayout) -> list[UpdatePlan]:
    """Plan the update that trains the groups with these `numbers`, for each data-parallel rank."""
    if layout.share_prefixes:
        sequences, shared = _depth_first(groups, numbers)
    else:
        sequences = [(g, t) for g in numbers for t in range(len(groups[g].lengths))]
        shared = [0] * len(sequences)
    lengths = np.array([groups[g].lengths[t] for g, t in sequences], np.int64)
    # With shared prefixes it is a whole micro-batch that is padded, and never beyond `max_tokens`.
    sizes = lengths if layout.share_prefixes else lengths + -lengths % layout.sequence_multiple
    if (longest := sizes.max(initial=0)) > layout.max_tokens:
        raise ValueError(f"a sequence of {longest} tokens does not fit a micro-batch of {layout.max_tokens}")
    loss_tokens = np.array([groups[g].loss_tokens[t] for g, t in sequences], np.int64)
    forest = Forest(sizes, np.array(shared, np.int64), loss_tokens, np.array([g for g, _ in sequences]))
    return [
        UpdatePlan(
            microbatches=[[sequences[i] for i in each.members] for each in bins],
            tokens=int(lengths.sum()),
            loss_tokens=int(loss_tokens.sum()),
            episodes=sum(groups[g].episodes for g in numbers),
        )
        for bins in BinPacker(forest, layout.max_tokens, layout.data_ranks, layout.microbatch_multiple).pack()
    ]


def _depth_first(groups: Sequence[GroupSizes], numbers: range) -> tuple[list[SequenceIndex], list[int]]:
    """These groups' sequences in the order of one prefix tree, and what each shares with the one before."""
    prefixes = [groups[g].prefixes or SharedPrefixes.none(groups[g].lengths) for g in numbers]
    across = PrefixTree.of([np.frombuffer(each.digests, np.uint64) for each in prefixes])
    sequences, shared = [], []
    for index, digests in zip(across.order, across.shared, strict=True):
        tree = prefixes[index].tree
        sequences += [(numbers[index], t) for t in tree.order]
        shared += [digest_length(digests), *tree.shared[1:]]
    return sequences, shared


def pack(
    groups: Mapping[int, Group],
    plans: Sequence[UpdatePlan],
    layout: BatchLayout,
    top_k: int | None,
    version: int,
    *,
    old_caches: bool = False,
) -> Iterator[Batch]:
    """Build the batch that `plans` describe, for each pipeline stage in turn. Only their routes differ.

    `version` is the policy version being trained. `top_k` is None without routing replay. With `old_caches`
    an episode kept its KV cache through syncs, so all its tokens are as stale as its first.
    """
    totals = {number: _episode_tokens(group) for number, group in groups.items()}
    if old_caches:
        groups = {number: _as_old_as_their_caches(group) for number, group in groups.items()}

    def without_routes(places: list[SequenceIndex]) -> tuple[Microbatch, list[Trajectory]]:
        rows = None
        if layout.share_prefixes:
            tree = tree_of([groups[g].trajectories[t] for g, t in places])
            places, rows = [places[i] for i in tree.order], tree.rows()
        members = [groups[g].trajectories[t] for g, t in places]
        return _microbatch(members, [totals[g][t] for g, t in places], rows, version), members

    packed = [[without_routes(places) for places in plan.microbatches] for plan in plans]
    for layers in layout.stage_layers:
        staged = [
            [replace(microbatch, routes=_routes(members, layers, top_k)) for microbatch, members in update]
            for update in packed
        ]
        yield Batch(
            [Update(each, p.tokens, p.loss_tokens, p.episodes) for each, p in zip(staged, plans, strict=True)]
        )


def tree_of(members: Sequence[Trajectory]) -> PrefixTree:
    """The prefix tree of trajectories' inputs. Routes count in all layers, whichever stage holds them."""
    routes = [t.routes for t in members if t.routes is not None]
    return PrefixTree.of([t.tokens[:-1] for t in members], routes or None)


def _episode_tokens(group: Group) -> list[int]:
    """For each trajectory, the loss tokens of its whole episode."""
    totals = []
    for episode in group.episodes():
        totals += [sum(int(t.loss_mask.sum()) for t in episode)] * len(episode)
    return totals


def _as_old_as_their_caches(group: Group) -> Group:
    trajectories = []
    for episode in group.episodes():
        oldest = min(t.versions[t.loss_mask].min() for t in episode)
        trajectories += [replace(t, versions=np.minimum(t.versions, oldest)) for t in episode]
    return replace(group, trajectories=trajectories)


def _routes(members: list[Trajectory], layers: Sequence[int], top_k: int | None) -> NDArray[Any] | None:
    """The trajectories' routes in these MoE `layers`, end to end: [T, layers, top-k]."""
    if top_k is None:
        return None
    blocks = [np.take(t.routes, list(layers), axis=1) for t in members if t.routes is not None]
    return np.concatenate([np.empty((0, len(layers), top_k), np.uint8), *blocks])


def _microbatch(
    members: list[Trajectory], episode_tokens: list[int], rows: NDArray[np.int32] | None, version: int
) -> Microbatch:
    """Concatenate trajectories, shifted by one: inputs lose their last token, and targets their first."""
    lengths = np.array([len(t.tokens) - 1 for t in members], np.int32)
    loss_mask = _join((t.loss_mask[1:] for t in members), np.bool_)
    return Microbatch(
        lengths=lengths,
        tokens=_join((t.tokens[:-1] for t in members), np.int32),
        targets=_join((t.tokens[1:] for t in members), np.int32),
        loss_mask=loss_mask,
        logprobs=_join((t.logprobs[1:] for t in members), np.float32),
        advantages=np.repeat(np.array([t.advantage for t in members], np.float32), lengths) * loss_mask,
        staleness=(version - _join((t.versions[1:] for t in members), np.int32)) * loss_mask,
        routes=None,
        episode_tokens=np.array(episode_tokens, np.int32),
        rows=rows,
        values=per_token.concatenate(
            [(len(t.tokens) - 1, per_token.select(t.values, slice(1, None))) for t in members]
        ),
    )


def _join(parts: Iterable[np.ndarray], dtype: DTypeLike) -> np.ndarray:
    """Concatenate arrays, of which there may be none."""
    return np.concatenate([np.empty(0, dtype), *parts])
