"""Building a rank's batch from groups, following the controller's plan."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from megarl.records import Batch, Group, Microbatch, Trajectory, Update
from megarl.rollout.batching import Place, UpdatePlan


def pack(
    groups: Mapping[int, Group],
    plans: Sequence[UpdatePlan],
    layers: Sequence[int],
    top_k: int | None,
    version: int,
) -> Batch:
    """For the stage that holds these MoE `layers` and trains `version`. `top_k` is None without replay."""
    totals = {number: _episode_tokens(group) for number, group in groups.items()}

    def microbatch(places: list[Place]) -> Microbatch:
        members = [groups[g].trajectories[t] for g, t in places]
        return _microbatch(members, [totals[g][t] for g, t in places], list(layers), top_k, version)

    return Batch(
        [Update(list(map(microbatch, p.microbatches)), p.tokens, p.loss_tokens, p.episodes) for p in plans]
    )


def _episode_tokens(group: Group) -> list[int]:
    """For each trajectory, the loss tokens of its whole episode."""
    totals = []
    for episode in group.episodes():
        totals += [sum(int(t.loss_mask.sum()) for t in episode)] * len(episode)
    return totals


def _microbatch(
    members: list[Trajectory], episode_tokens: list[int], layers: list[int], top_k: int | None, version: int
) -> Microbatch:
    lengths = np.array([len(t.tokens) - 1 for t in members], np.int32)
    loss_mask = _join((t.loss_mask[1:] for t in members), np.bool_)
    routes = None
    if top_k is not None:
        blocks = [np.take(t.routes, layers, axis=1) for t in members if t.routes is not None]
        routes = np.concatenate([np.empty((0, len(layers), top_k), np.uint8), *blocks])
    return Microbatch(
        lengths=lengths,
        tokens=_join((t.tokens[:-1] for t in members), np.int32),
        targets=_join((t.tokens[1:] for t in members), np.int32),
        loss_mask=loss_mask,
        logprobs=_join((t.logprobs[1:] for t in members), np.float32),
        advantages=np.repeat(np.array([t.advantage for t in members], np.float32), lengths) * loss_mask,
        ages=(version - _join((t.versions[1:] for t in members), np.int32)) * loss_mask,
        routes=routes,
        episode_tokens=np.array(episode_tokens, np.int32),
    )


def _join(parts: Iterable[np.ndarray], dtype: DTypeLike) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype), *parts])
