"""From held-out responses to metrics."""

import statistics
from dataclasses import dataclass

from megarl.monitor.samples import Example
from megarl.records import Metrics

_EXAMPLES = 3


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    examples: list[Example]


def summarise(results: list[Example | None]) -> Evaluation:
    """None stands for a prompt that was too long to try."""
    scored = [result for result in results if result is not None]
    metrics = {
        "eval/reward": statistics.fmean(result.reward for result in scored),
        "eval/truncated": statistics.fmean(result.truncated for result in scored),
        "eval/prompts": len(scored),
        "eval/too_long": len(results) - len(scored),
    }
    return Evaluation(metrics, scored[:_EXAMPLES])
