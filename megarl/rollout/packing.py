"""Sequence packing: from a step's groups to each rank's micro-batches, with no padding between sequences.

It has two halves. The controller runs `plan_step`, which sees only lengths and says where each sequence
goes. Workers then run `pack`, which follows that plan and concatenates the arrays.

For sequences of 9, 7, 6, 5, 4 and 3 positions, micro-batches of up to 12, and two data-parallel ranks:

    count   34 positions need 3 micro-batches, rounded up to 4 so that each rank runs as many
    fill    longest first, each into the emptiest:   [9]   [7]   [6 3]   [5 4]
    deal    fullest first, back and forth:           rank 0: [9] [7]     rank 1: [6 3] [5 4]
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from megarl.records import Batch, BatchLayout, Group, Microbatch, Trajectory, Update
from megarl.rollout.prefix_tree import PrefixTree

type SequenceIndex = tuple[int, int]  # a group's number in the step, and a trajectory's in the group


@dataclass(frozen=True)
class GroupSizes:
    """All that the plan needs to know of a group."""

    lengths: list[int]  # of each trajectory, in positions: one fewer than its tokens
    loss_tokens: list[int]  # of each trajectory
    episodes: int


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
    sequences = [(g, t) for g in numbers for t in range(len(groups[g].lengths))]
    lengths = [groups[g].lengths[t] for g, t in sequences]
    sizes = [_round_up(length, layout.sequence_multiple) for length in lengths]
    bins = _fill(sizes, layout.max_tokens, layout.data_ranks * layout.microbatch_multiple)
    bins.sort(key=lambda items: -sum(sizes[i] for i in items))
    # Dealing back and forth gives the ranks similar totals, and similar work before each collective.
    rounds = [
        dealt[::-1] if number % 2 else dealt
        for number, dealt in enumerate(itertools.batched(bins, layout.data_ranks))
    ]
    return [
        UpdatePlan(
            microbatches=[[sequences[i] for i in items] for items in rank_bins],
            tokens=sum(lengths),
            loss_tokens=sum(sum(groups[g].loss_tokens) for g in numbers),
            episodes=sum(groups[g].episodes for g in numbers),
        )
        for rank_bins in zip(*rounds, strict=True)
    ]


def _fill(sizes: list[int], capacity: int, multiple: int) -> list[list[int]]:
    """Put the indices of `sizes` into evenly filled bins, whose number is a multiple of `multiple`."""
    longest_first = sorted(range(len(sizes)), key=lambda i: -sizes[i])
    if sizes and max(sizes) > capacity:
        raise ValueError(f"a sequence of {max(sizes)} tokens does not fit a micro-batch of {capacity}")
    count = max(1, math.ceil(sum(sizes) / capacity))
    while True:
        count = _round_up(count, multiple)
        bins: list[list[int]] = [[] for _ in range(count)]
        lightest = [(0, number) for number in range(count)]  # a heap of (load, bin)
        for index in longest_first:
            if lightest[0][0] + sizes[index] > capacity:
                heapq.heappush(lightest, (0, len(bins)))
                bins.append([])
            load, number = lightest[0]
            bins[number].append(index)
            heapq.heapreplace(lightest, (load + sizes[index], number))
        if len(bins) == count:
            return bins
        count = len(bins)  # bins were added on the way; start over, or those would stay nearly empty


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def pack(
    groups: Mapping[int, Group],
    plans: Sequence[UpdatePlan],
    layout: BatchLayout,
    top_k: int | None,
    version: int,
) -> Iterator[Batch]:
    """Build the batch that `plans` describe, for each pipeline stage in turn. Only their routes differ.

    `version` is the policy version being trained. `top_k` is None without routing replay.
    """
    totals = {number: _episode_tokens(group) for number, group in groups.items()}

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
    )


def _join(parts: Iterable[np.ndarray], dtype: DTypeLike) -> np.ndarray:
    """Concatenate arrays, of which there may be none."""
    return np.concatenate([np.empty(0, dtype), *parts])
