"""Dividing a step's sequences among updates, ranks and micro-batches, from their lengths alone."""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from megarl.records import BatchLayout
from megarl.rollout.buffer import Entry

type Place = tuple[int, int]  # a group's number in the step, and a trajectory's in the group


@dataclass(frozen=True)
class UpdatePlan:
    """One rank's part of one update. The counts are over all ranks."""

    microbatches: list[list[Place]]
    tokens: int
    loss_tokens: int
    episodes: int


def plan_step(entries: Sequence[Entry], layout: BatchLayout) -> list[list[UpdatePlan]]:
    """[data rank][update]. A group is never split between updates."""
    bounds = [len(entries) * i // layout.updates for i in range(layout.updates + 1)]
    by_update = [_plan_update(entries, range(*span), layout) for span in itertools.pairwise(bounds)]
    return [list(updates) for updates in zip(*by_update, strict=True)]


def _plan_update(entries: Sequence[Entry], groups: range, layout: BatchLayout) -> list[UpdatePlan]:
    places = [(g, t) for g in groups for t in range(len(entries[g].lengths))]
    lengths = [entries[g].lengths[t] for g, t in places]
    loss_tokens = [entries[g].loss_tokens[t] for g, t in places]
    sizes = [_round_up(length, layout.sequence_multiple) for length in lengths]
    bins = _fill(sizes, layout.max_tokens, layout.data_ranks * layout.microbatch_multiple)
    bins.sort(key=lambda items: -sum(sizes[i] for i in items))
    # Dealt back and forth, so that ranks have like totals, and like work at each collective.
    rounds = [r[:: (-1) ** n] for n, r in enumerate(itertools.batched(bins, layout.data_ranks))]
    counts = sum(lengths), sum(loss_tokens), sum(len(entries[g].rewards) for g in groups)
    return [
        UpdatePlan([[places[i] for i in items] for items in mine], *counts)
        for mine in zip(*rounds, strict=True)
    ]


def _fill(sizes: list[int], capacity: int, multiple: int) -> list[list[int]]:
    """Indices into `sizes`, in evenly filled bins whose number is a multiple of `multiple`."""
    longest_first = sorted(range(len(sizes)), key=lambda i: -sizes[i])
    if sizes and max(sizes) > capacity:
        raise ValueError(f"a sequence of {max(sizes)} tokens does not fit a micro-batch of {capacity}")
    count = max(1, math.ceil(sum(sizes) / capacity))
    while True:
        count = _round_up(count, multiple)
        bins: list[list[int]] = [[] for _ in range(count)]
        lightest = [(0, number) for number in range(count)]
        for index in longest_first:
            if lightest[0][0] + sizes[index] > capacity:
                heapq.heappush(lightest, (0, len(bins)))
                bins.append([])
            load, number = lightest[0]
            bins[number].append(index)
            heapq.heapreplace(lightest, (load + sizes[index], number))
        if len(bins) == count:
            return bins
        count = len(bins)  # begin again with them all, so that the late ones are not left light


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
