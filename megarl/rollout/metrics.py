"""What the controller tells the loop about a step's samples, and the `rollout/` metrics."""

import operator
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from megarl.config.schema import Config
from megarl.records import DroppedPrompt, DropReason, Metrics, metric_name
from megarl.rewards.scores import FAILURES, mean_parts
from megarl.rollout.buffer import Entry
from megarl.rollout.staleness import Drop
from megarl.rundir.samples import Example, Snapshot

_MOST_SOURCES = 32  # a step with more values of `data_source` gets no metric for each


@dataclass(frozen=True)
class StepReport:
    """All that comes with a batch besides its tensors. Every rank gets the same one."""

    metrics: Metrics
    on_policy: bool  # every token was sampled by the policy version that this step trains
    examples: list[Example]
    dropped: list[DroppedPrompt]  # since the last step
    epochs_done: int
    snapshot: Snapshot | None = None


@dataclass(frozen=True)
class WorkerCounts:
    """A worker's running totals. They add over workers, and a difference covers a stretch of time."""

    generated_tokens: int = 0
    reprefill_tokens: int = 0  # that a server read again, to continue a partial rollout
    prefill_tokens: int = 0
    retractions: int = 0
    request_retries: int = 0
    generate_seconds: float = 0.0  # with a request in flight, over the number of workers: the sum is a mean
    scored_responses: int = 0
    reward_failures: Counter[str] = field(default_factory=Counter)  # among those, by status

    def __add__(self, other: "WorkerCounts") -> "WorkerCounts":
        return self._combine(other, operator.add)

    def __sub__(self, other: "WorkerCounts") -> "WorkerCounts":
        return self._combine(other, operator.sub)

    def _combine(self, other: "WorkerCounts", operation: Callable[[Any, Any], Any]) -> "WorkerCounts":
        return WorkerCounts(*(operation(getattr(self, f.name), getattr(other, f.name)) for f in fields(self)))


def step_metrics(
    entries: list[Entry], version: int, drops: list[Drop], counts: WorkerCounts, config: Config
) -> Metrics:
    """The metrics of the step that trains `version` on `entries`. `counts` are since the last step."""
    rewards = [reward for entry in entries for reward in entry.rewards]
    staleness = [version - entry.oldest_version for entry in entries]
    scored = max(counts.scored_responses, 1)
    return {
        "rollout/response_tokens": sum(sum(entry.loss_tokens) for entry in entries) / len(rewards),
        "rollout/tokens": sum(length + 1 for entry in entries for length in entry.lengths),
        "rollout/sequences": sum(len(entry.lengths) for entry in entries) / len(rewards),
        "rollout/truncated": sum(entry.truncated for entry in entries) / len(rewards),
        "rollout/staleness_max": max(staleness),
        "rollout/staleness_mean": statistics.fmean(staleness),
        "rollout/epoch": max(entry.draw.epoch for entry in entries),
        "rollout/dropped": len(drops),
        "rollout/too_long": sum(drop.reason == DropReason.TOO_LONG for drop in drops),
        **{f"rollout/reward_{status}": counts.reward_failures[status] / scored for status in FAILURES},
        "rollout/generated_tokens": counts.generated_tokens,
        "rollout/prefill_tokens": counts.prefill_tokens,
        "rollout/retractions": counts.retractions,
        "rollout/reprefill_tokens": counts.reprefill_tokens,
        "rollout/retries": counts.request_retries,
        "perf/generate_seconds": counts.generate_seconds,
    }


def reward_metrics(
    entries: list[Entry], drops: list[Drop], source_of: Callable[[int], object], pass_score: float
) -> Metrics:
    """The step's rewards: as trained, by part, before the filters, and by the `data_source` of a row."""
    filtered = [drop for drop in drops if drop.reason in (DropReason.EQUAL_REWARDS, DropReason.FILTERED)]
    means = [(entry.draw.row, statistics.fmean(entry.rewards)) for entry in entries]
    means += [(drop.draw.row, drop.reward or 0.0) for drop in filtered]
    alike = [entry.rewards[0] for entry in entries if len(set(entry.rewards)) == 1]
    alike += [drop.reward or 0.0 for drop in filtered if drop.reason == DropReason.EQUAL_REWARDS]
    by_source = defaultdict(list)
    for row, mean in means:
        if (source := source_of(row)) is not None:
            by_source[metric_name(source)].append(mean)
    parts = mean_parts(scores for entry in entries for scores in entry.scores)
    sources = by_source.items() if len(by_source) <= _MOST_SOURCES else ()
    return {
        "rollout/reward": statistics.fmean(reward for entry in entries for reward in entry.rewards),
        "rollout/signal": statistics.fmean(len(set(entry.rewards)) > 1 for entry in entries),
        "rollout/unfiltered_reward": statistics.fmean(mean for _, mean in means),
        "rollout/all_right": sum(reward >= pass_score for reward in alike) / len(means),
        "rollout/all_wrong": sum(reward < pass_score for reward in alike) / len(means),
        **{f"rollout/score/{name}": mean for name, mean in parts.items()},
        **{f"rollout/source/{name}/reward": statistics.fmean(each) for name, each in sources},
    }
