"""Calling a reward function as its signature asks: ours, verl's, AReaL's, TRL's or slime's."""

import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from megarl.errors import MegarlError
from megarl.rewards.scores import RewardInput

_LABEL = ("label", "ground_truth")
_RESPONSE = ("response", "solution_str", "completions", "completion")
# The names of the parameters that get token ids, each with its field of `RewardInput`.
_IDS = {"prompt_ids": "prompt_ids", "response_ids": "response_ids", "completion_ids": "response_ids"}
# The parameters that can be filled whatever columns a row has.
_ALWAYS = {
    "prompt",
    "prompts",
    "truncated",
    "still_reasoning",
    "data_source",
    "extra_info",
    *_RESPONSE,
    *_IDS,
}
# The parameters of TRL's batches. A function that has one of `_SINGLE` beside them takes single values.
_BATCHES = ("prompts", "completions", "completion_ids")
_SINGLE = {"prompt", "prompt_ids", "response", "response_ids", "solution_str", "completion"}
# An annotation may be a string, as under `from __future__ import annotations`.
_TYPES: dict[Any, type] = {str: str, int: int, float: float, "str": str, "int": int, "float": float}


class UserFunction:
    """A reward function, called with the arguments that its parameters name.

    A parameter gets the response, prompt or label, under any of the usual names, or else the row's column of
    its name. Two conventions are recognised as a whole: slime's `(args, sample)`, and TRL's, which takes
    batches. `label_argument` and `columns` are what it requires of a row, to be checked before the run.
    """

    def __init__(self, name: str, function: Callable[..., Any], kwargs: Mapping[str, Any] = {}) -> None:
        """It is given those of `kwargs` that it takes, which go before any column."""
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise MegarlError(f"{name} is not a Python function") from None
        if any(p.kind is p.POSITIONAL_ONLY for p in parameters):
            raise MegarlError(f"{name} must accept its arguments by name")
        self._function = function
        self._wants_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._slime = list(self._named)[:2] == ["args", "sample"]
        names = self._named.keys()
        if "completions" in names:
            self.takes_batches = "prompt_ids" not in names
        else:
            self.takes_batches = self._wants_all and bool(names & _BATCHES) and not names & _SINGLE
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.wants_ids = self._slime or bool(names & _IDS) or (self.takes_batches and self._wants_all)

        self.kwargs = {k: x for k, x in kwargs.items() if self._slime or self._wants_all or k in names}
        required = [] if self._slime else [n for n, p in self._named.items() if p.default is p.empty]
        required = [name for name in required if name not in self.kwargs]
        self.label_argument = next((name for name in required if name in _LABEL), None)
        self.columns = [name for name in required if name not in _ALWAYS and name not in _LABEL]

    def __call__(self, reward_input: RewardInput) -> Any:
        if self._slime:
            return self._function(
                SimpleNamespace(**self.kwargs) if self.kwargs else None, _slime_sample(reward_input)
            )
        offered = self._arguments(reward_input)
        if self.takes_batches:  # so each value is a list of one
            if not isinstance(reward_input.prompt, str):
                offered["completions"] = [{"role": "assistant", "content": reward_input.response}]
            offered = {name: [value] for name, value in offered.items()}
        return self._function(**offered | self.kwargs)

    def _arguments(self, reward_input: RewardInput) -> dict[str, Any]:
        """The keyword arguments for one call. An alias is passed only if a parameter names it."""
        offered = {**reward_input.row, "prompt": reward_input.prompt, "response": reward_input.response}
        offered["truncated"] = reward_input.truncated
        others = {"prompts": reward_input.prompt, "data_source": reward_input.row.get("data_source")}
        others["extra_info"] = reward_input.row.get("extra_info") or {}
        others["still_reasoning"] = reward_input.still_reasoning
        others |= dict.fromkeys(_RESPONSE, reward_input.response)
        others |= {name: getattr(reward_input, field) for name, field in _IDS.items()}
        if reward_input.label is not None:
            offered["label"] = reward_input.label
            others["ground_truth"] = reward_input.label
        named = {name: value for name, value in (offered | others).items() if name in self._named}
        if self.takes_batches and self._wants_all:
            named |= {name: others[name] for name in _BATCHES}
        elif not self.takes_batches:
            named = {name: _as_annotated(value, self._named[name]) for name, value in named.items()}
        return offered | named if self._wants_all else named


def _as_annotated(value: Any, parameter: inspect.Parameter) -> Any:
    """Convert between text and numbers as the parameter is annotated.

    So `72` and `"72"` are the same label, whichever of them the file's format could hold.
    """
    kind = _TYPES.get(parameter.annotation) if isinstance(parameter.annotation, str | type) else None
    if kind is str and type(value) in (int, float):
        return str(value).removesuffix(".0")
    return kind(value) if kind and isinstance(value, str) else value


def _slime_sample(reward_input: RewardInput) -> SimpleNamespace:
    """A stand-in for slime's `Sample`, with the fields that a reward reads."""
    return SimpleNamespace(
        prompt=reward_input.templated_prompt or reward_input.prompt,
        response=reward_input.response,
        label=reward_input.label,
        metadata=reward_input.row.get("metadata") or {},
        tokens=reward_input.prompt_ids + reward_input.response_ids,
        response_length=len(reward_input.response_ids),
    )
