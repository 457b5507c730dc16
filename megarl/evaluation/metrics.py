"""Turning scored held-out responses into the `eval/` metrics, and writing them out."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from megarl.config.monitor import EvalConfig
from megarl.errors import MegarlError
from megarl.records import Metrics, metric_name
from megarl.rewards.scores import FAILURES, OK, Score, mean_parts
from megarl.rundir.samples import Example, excerpt
from megarl.sampling.responses import EvalGroup
from megarl.storage.atomic import atomic_file

_EXAMPLES = 3
_MOST_SOURCES = 32  # a set with more values of `data_source` gets no metrics for each


@dataclass(frozen=True)
class Evaluation:
    """The outcome of one evaluation: its metrics, and a few responses to show."""

    metrics: Metrics
    examples: list[Example]


def pass_at(k: int, samples: int, passed: int) -> float:
    """The unbiased estimate of pass@k for a prompt on which `passed` of `samples` responses passed.

    It is the chance that k of them, drawn without replacement, include one that passed.
    """
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def summarise(sets: Mapping[str, list[EvalGroup]], config: EvalConfig) -> Evaluation:
    """Compute the metrics of the held-out sets, which are given by name.

    The metrics directly under `eval/` give each set the same weight. With several sets, each also has its own
    under `eval/SET/`. A set with several data sources has theirs under `eval/SET/SOURCE/`.
    """
    metrics: Metrics = {}
    by_set = []
    for name, groups in sets.items():
        _check(name, groups, config.pass_key)
        by_set.append(_set_metrics(groups, config))
        parts = {name: groups} if len(sets) > 1 else {}
        parts |= {f"{name}/{source}": part for source, part in _by_source(groups).items()}
        for prefix, part in parts.items():
            metrics |= {f"eval/{prefix}/{key}": value for key, value in _set_metrics(part, config).items()}
    overall: Metrics = {}
    for key in dict.fromkeys(key for set_metrics in by_set for key in set_metrics):
        values = [set_metrics[key] for set_metrics in by_set if key in set_metrics]
        if key.startswith("pass@") and len(values) < len(by_set):  # some set has fewer samples
            continue
        is_count = key in ("prompts", "too_long", "rejected")
        overall[f"eval/{key}"] = sum(values) if is_count else statistics.fmean(values)
    examples = [
        Example(excerpt(group.prompt), excerpt(first.response), first.reward, first.truncated)
        for group in next(iter(sets.values()))
        for first in group.responses[:1]
        if first.score.status == OK
    ]
    return Evaluation(overall | metrics, examples[:_EXAMPLES])


def write_trajectories(path: Path, sets: Mapping[str, list[EvalGroup]]) -> None:
    """Write every response of an evaluation to a JSONL file, one to a line."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        for name, groups in sets.items():
            for group in groups:
                for number, scored in enumerate(group.responses):
                    line = {
                        "set": name,
                        "prompt_id": group.prompt_id,
                        "sample": number,
                        "prompt": group.prompt,
                        "response": scored.response,
                        "label": group.label,
                        "reward": scored.score.value,
                        "scores": scored.score.parts,
                        "status": scored.score.status,
                        "detail": scored.score.detail,
                        "response_tokens": scored.tokens,
                        "truncated": scored.truncated,
                        "version": scored.version,
                        **scored.transcript,
                    }
                    file.write(json.dumps(line).encode() + b"\n")


def _check(name: str, groups: Sequence[EvalGroup], pass_key: str | None) -> None:
    """Refuse a set in which nothing was scored, since its metrics would be mistaken for a reward of 0."""
    scores = [scored.score for group in groups for scored in group.responses]
    if not scores:
        if rejection := next((group.rejection for group in groups if group.rejection), None):
            raise MegarlError(f"no prompt in the held-out set {name!r} can be evaluated: {rejection}")
        raise MegarlError(f"every prompt in the held-out set {name!r} is too long to evaluate")
    if all(score.status != OK for score in scores):
        raise MegarlError(f"the reward failed on all of the held-out set {name!r}: {scores[-1].detail}")
    if pass_key and pass_key not in (parts := {part for score in scores for part in score.parts}):
        raise MegarlError(
            f"eval.pass_key is {pass_key}, but in {name!r} the reward's parts are {sorted(parts)}"
        )


def _by_source(groups: Sequence[EvalGroup]) -> dict[str, list[EvalGroup]]:
    """The groups by `data_source`, named so as to fit in a metric. Empty with one source, or too many."""
    parts = defaultdict(list)
    for group in groups:
        if group.responses:
            parts[metric_name(group.source)].append(group)
    return parts if 1 < len(parts) <= _MOST_SOURCES else {}


def _set_metrics(groups: Sequence[EvalGroup], config: EvalConfig) -> Metrics:
    """The metrics of these groups, with no prefix. pass@k is for each power of two, and `eval.samples`."""
    tried = [group for group in groups if group.responses]
    responses, samples = [scored for group in tried for scored in group.responses], len(tried[0].responses)
    passed = [sum(_passes(scored.score, config) for scored in group.responses) for group in tried]
    parts = mean_parts(scored.score.parts for scored in responses)
    ks = sorted({2**power for power in range(samples.bit_length())} | {samples})
    rejected = sum(bool(group.rejection) for group in groups)
    statuses = Counter(scored.score.status for scored in responses)
    return {
        "reward": statistics.fmean(scored.reward for scored in responses),
        **{f"pass@{k}": statistics.fmean(pass_at(k, samples, count) for count in passed) for k in ks},
        **{f"score/{name}": mean for name, mean in parts.items()},
        "response_tokens": statistics.fmean(scored.tokens for scored in responses),
        "truncated": statistics.fmean(scored.truncated for scored in responses),
        "prompts": len(tried),
        "too_long": len(groups) - len(tried) - rejected,
        "rejected": rejected,
        **{f"reward_{status}": statuses[status] / len(responses) for status in FAILURES},
    }


def _passes(score: Score, config: EvalConfig) -> bool:
    value = score.parts.get(config.pass_key) if config.pass_key else score.value
    return score.status == OK and value is not None and value >= config.pass_score
