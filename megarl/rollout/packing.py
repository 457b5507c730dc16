"""Building a rank's batch from groups, following the controller's plan."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from megarl.records import Batch, Group, Microbatch, Trajectory, Update
from megarl.rollout.batching import UpdatePlan


def pack(
    groups: Mapping[int, Group],
    plans: Sequence[UpdatePlan],
    layers: Sequence[int],
    top_k: int | None,
    version: int,
) -> Batch:
    """For the stage that holds these MoE `layers` and trains `version`. `top_k` is None without replay."""

    def update(plan: UpdatePlan) -> Update:
        members = [[groups[g].trajectories[t] for g, t in places] for places in plan.microbatches]
        microbatches = [_microbatch(trajectories, list(layers), top_k, version) for trajectories in members]
        return Update(microbatches, plan.tokens, plan.loss_tokens, plan.sequences)

    return Batch([update(plan) for plan in plans])


def _microbatch(members: list[Trajectory], layers: list[int], top_k: int | None, version: int) -> Microbatch:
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
    )


def _join(parts: Iterable[np.ndarray], dtype: DTypeLike) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype), *parts])
