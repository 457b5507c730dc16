"""The input of a reward function, and its result."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from megarl.errors import MegarlError

OK, TIMEOUT, ERROR, MEMORY, NAN = "ok", "timeout", "error", "memory", "nan"
INFRASTRUCTURE = "infrastructure"  # a sandbox, judge or service failed, which says nothing about the policy
ABSTAINED = "abstained"  # one function of a sum has no say on this row; `Scorer` never returns it
PENALISED = "penalised"  # an agent failed by the policy's doing, and gets `agent.penalty`
FAILURES = (TIMEOUT, ERROR, MEMORY, NAN, INFRASTRUCTURE, PENALISED)


@dataclass(frozen=True)
class RewardInput:
    """All that a reward function may ask for about one response."""

    prompt_id: int | str
    prompt: str | list[dict[str, Any]]
    response: str
    label: Any = None
    row: dict[str, Any] = field(default_factory=dict)
    truncated: bool = False
    prompt_ids: list[int] = field(default_factory=list)
    response_ids: list[int] = field(default_factory=list)
    templated_prompt: str = ""  # the text of `prompt_ids`, special tokens and all
    still_reasoning: bool = False  # the prompt opened a `<think>`, and the response has not closed it


@dataclass(frozen=True)
class Score:
    """The outcome of scoring one response: a reward, or the kind of failure."""

    value: float | None  # None unless the status is OK
    status: str = OK  # or one of FAILURES
    detail: str = ""  # for people: why it failed, or why it got this value
    parts: dict[str, float] = field(default_factory=dict)  # further numbers, and a sum's terms, by name


def mean_parts(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each part of a reward, over the responses that have it."""
    values = defaultdict(list)
    for each in parts:
        for name, value in each.items():
            values[name].append(value)
    return {name: statistics.fmean(each) for name, each in values.items()}


class ServiceDown(MegarlError):
    """A reward's service could not be reached, or kept failing. The response is not to blame."""
