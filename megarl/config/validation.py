"""Turning plain values into a `Config`, with a readable line for each thing that is wrong."""

import contextlib
import copy
import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from megarl.config.foreign_keys import our_key_for
from megarl.config.learner import DEVICE_DEFAULTS
from megarl.config.scalars import QUOTING_ADVICE
from megarl.config.schema import Config
from megarl.config.section import Section

# SFT samples nothing. These override the file, so that one config can serve SFT and the RL that follows it.
_FIXED_BY_SFT: dict[str, dict[str, object]] = {
    "data": {"answered": True},
    "rollout": {"group_size": 1, "max_staleness": 0, "replay_routes": False, "top_p": 1.0, "top_k": -1},
    "filter": {"equal_rewards": False, "retire_above": None},
}
_NEAR = 2.1  # of a likeness that is 3 for equal keys
_COLOCATED_DEFAULTS = (("rollout", "max_staleness", 0), ("sync", "link", "gloo"))


@dataclass
class Validated:
    """The result of validation: every problem, and as much of a config as could be built despite them.

    Later checks can then run too, so that the user sees all problems at once. `config` has defaults in place
    of the `doubtful` keys, which were invalid or probably misspelt. It is None if a required key is among
    them.
    """

    config: Config | None = None
    problems: list[str] = field(default_factory=list)
    doubtful: set[str] = field(default_factory=set)


def keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every dotted key with its field, sections included."""
    for name, info in section.model_fields.items():
        yield prefix + name, info
        if inner := _section_type(info):
            yield from keys(inner, f"{prefix}{name}.")


def validate(values: dict[Any, Any]) -> Validated:
    """Validate plain values. If some are wrong, describe each, and build a config from the rest."""
    values, result = _with_defaults(values), Validated()
    try:
        return Validated(Config.model_validate(values))
    except ValidationError as failure:
        errors = failure.errors()
    known = dict(keys())
    for error in errors:
        key = ".".join(map(str, error["loc"]))
        if error["type"] in ("extra_forbidden", "invalid_key"):
            for unknown, advice, meant in _unknown(key, error["input"], list(known)):
                result.problems.append(f"{unknown} is not a key; {advice}")
                result.doubtful |= {meant} if meant else set()
        else:
            result.problems.append(_describe(key, error))
            result.doubtful.add(key)
        _remove(values, error["loc"])
    with contextlib.suppress(ValidationError):
        result.config = Config.model_validate(values)
    return result


def _section_type(info: FieldInfo) -> type[Section] | None:
    kinds = () if get_origin(info.annotation) is dict else (info.annotation, *get_args(info.annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)


def _with_defaults(values: dict[Any, Any]) -> dict[Any, Any]:
    """A copy of the values with the defaults that depend on other keys, such as `run.device`."""
    values = copy.deepcopy(values)
    for name, info in Config.model_fields.items():
        # So that a section left empty has its defaults, and a missing one names its required keys.
        if values.get(name) is None and (name in values or info.is_required()):
            values[name] = {}
    sft = _given(values, "algorithm", "loss") == "sft"
    needs_no_reward = (
        sft or values.get("agent") or values.get("teacher") or _given(values, "rollout", "function")
    )
    if needs_no_reward and isinstance(values["reward"], dict):
        values["reward"].setdefault("function", None)
    for name, fixed in _FIXED_BY_SFT.items() if sft else ():
        if isinstance(values.setdefault(name, {}), dict):
            values[name] |= fixed
    device = _given(values, "run", "device")
    for name, defaults in DEVICE_DEFAULTS.get(str(device), {}).items():
        if isinstance(values.setdefault(name, {}), dict):
            values[name] = defaults | values[name]
    if _given(values, "cluster", "colocate") is True:
        for name, key, default in _COLOCATED_DEFAULTS:
            if isinstance(section := values.setdefault(name, {}), dict) and section.get(key) is None:
                section[key] = default
    return values


def _given(values: dict[Any, Any], section: str, key: str) -> Any:
    return values[section].get(key) if isinstance(values.get(section), dict) else None


def _describe(key: str, error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return f"{key} is required"
    if error["type"] == "model_type":
        return f"{key} should be a section of keys, not {error['input']!r:.80}"
    if error["type"] == "string_type" and error["input"] is not None:
        return f"{key} should be text, but YAML reads it as {error['input']!r:.80}; {QUOTING_ADVICE}"
    message = error["msg"].removeprefix("Value error, ")
    return f"{key}: {message[0].lower()}{message[1:]} (got {error['input']!r:.80})"


def _unknown(key: str, value: object, known: list[str]) -> Iterator[tuple[str, str, str | None]]:
    """Advice on an unknown key, or on those beneath it: the key, the advice, and the key that is meant."""
    foreign = {each: ours for each in (key, *_beneath(key, value)) if (ours := our_key_for(each))}
    for each, ours in foreign.items():
        yield each, f"megarl calls that {ours} (see docs/migrating.md)", ours
    if not foreign:
        is_section = isinstance(value, dict) and not any(each.endswith(f".{key}") for each in known)
        nearest = _nearest(key, list(Config.model_fields) if is_section and "." not in key else known)
        yield key, f"did you mean {nearest}?" if nearest else "docs/configuration.md lists them all", nearest


def _beneath(key: str, value: object) -> Iterator[str]:
    for name, inner in value.items() if isinstance(value, dict) else ():
        yield from (f"{key}.{name}", *_beneath(f"{key}.{name}", inner))


def _nearest(key: str, known: list[str]) -> str | None:
    """The known key that is most like an unknown one, or None if none is near. A far one would mislead.

    The last part counts most, so that a key in the wrong section is found in the right one.
    """

    def likeness(candidate: str) -> float:
        whole = difflib.SequenceMatcher(None, key.lower(), candidate).ratio()
        last = difflib.SequenceMatcher(None, key.lower().split(".")[-1], candidate.split(".")[-1]).ratio()
        return whole + 2 * last

    nearest = max(known, key=likeness)
    return nearest if likeness(nearest) >= _NEAR else None


def _remove(values: dict[Any, Any], location: tuple[int | str, ...]) -> None:
    first, *rest = location
    if rest and isinstance(values.get(first), dict):
        _remove(values[first], tuple(rest))
    else:
        values.pop(first, None)
