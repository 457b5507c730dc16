"""Loading a reward function by its name in the config, calling it, and turning its result into a `Score`."""

import asyncio
import contextlib
import inspect
import itertools
import math
import traceback
from collections.abc import Callable
from typing import Any

from megarl.config.data import RewardConfig
from megarl.config.plugins import import_object
from megarl.errors import MegarlError
from megarl.records import metric_name
from megarl.rewards import maths
from megarl.rewards.scores import (
    ABSTAINED,
    ERROR,
    INFRASTRUCTURE,
    MEMORY,
    NAN,
    TIMEOUT,
    RewardInput,
    Score,
    ServiceDown,
)
from megarl.rewards.signatures import UserFunction

_MOST_PARTS = 64


def function_names(config: RewardConfig) -> list[str]:
    """The name of every reward function in the config, each once."""
    choices = [config.function, *config.by_source.values()]
    return list(dict.fromkeys(name for choice in choices for name in weights_of(choice)))


def weights_of(choice: str | dict[str, float] | None) -> dict[str, float]:
    """A reward as `{function: weight}`, whichever form the config gives it in."""
    return {choice: 1.0} if isinstance(choice, str) else choice or {}


def choice_for(config: RewardConfig, row: dict[str, Any]) -> dict[str, float]:
    """The `{function: weight}` that scores this row: its data source's, or else `reward.function`."""
    return weights_of(config.by_source.get(str(row.get("data_source")), config.function))


def load_function(name: str, config: RewardConfig) -> UserFunction:
    """Load a reward by its name: `math`, `code`, a URL or an import path."""
    function: Callable[..., Any]
    if name == "math":
        function = maths.score
    elif name == "code":
        from megarl.rewards.code import code_reward

        function = code_reward(config)
    elif name.startswith(("http://", "https://")):
        from megarl.rewards.remote import remote_reward

        function = remote_reward(name, config)
    elif ":" in name:
        function = import_object(name)
    else:
        raise MegarlError(f"{name!r} is not math, code, a URL, pkg.module:name or file.py:name")
    return UserFunction(name, function, config.kwargs if ":" in name and "//" not in name else {})


def call(function: UserFunction, reward_input: RewardInput) -> Score:
    """Call a function that is not async, and return its failure as a score too.

    No event loop is running meanwhile, so the function may start its own.
    """
    try:
        value = function(reward_input)
        return _score_of(function, asyncio.run(_awaited(value)) if inspect.isawaitable(value) else value)
    except (Exception, SystemExit) as error:
        return failure(error)


async def call_async(function: UserFunction, reward_input: RewardInput, seconds: float) -> Score:
    """Call an async function for `seconds` at most, and return its failure as a score too."""
    try:
        async with asyncio.timeout(seconds) as deadline:
            return _score_of(function, await function(reward_input))
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return timed_out(seconds) if deadline.expired() else failure(error)


def timed_out(seconds: float) -> Score:
    return Score(None, TIMEOUT, f"ran past reward.timeout ({seconds:g} s)")


async def _awaited(value: Any) -> Any:
    return await value


def _score_of(function: UserFunction, returned: Any) -> Score:
    """Read a function's result. To TRL, None means that the function does not apply to the row."""
    abstains = (
        function.takes_batches
        and isinstance(returned, list)
        and [each is None for each in returned] == [True]
    )
    return (
        Score(None, ABSTAINED, "returned [None], and no other function gave a score")
        if abstains
        else as_score(returned)
    )


def as_score(returned: Any) -> Score:
    """Read what a reward returned: a number, a dict with `score` or `reward`, or a list of one of those."""
    if isinstance(returned, Score):
        return returned
    value = returned[0] if isinstance(returned, list) and len(returned) == 1 else returned
    parts = {}
    if isinstance(value, dict):
        key = "score" if "score" in value else "reward"
        numbers = ((name, x) for name, x in value.items() if name != key and _is_number(x))
        parts = {metric_name(name): float(x) for name, x in itertools.islice(numbers, _MOST_PARTS)}
        value = value.get(key)
    try:
        if math.isfinite(value):
            return Score(float(value), parts=parts)
    except (TypeError, ValueError, OverflowError):
        return Score(None, ERROR, f"returned {returned!r:.80}, which is not a number")
    return Score(None, NAN, f"returned {returned!r:.80}, which is not finite")


def _is_number(value: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        return math.isfinite(value)
    return False


def failure(error: BaseException) -> Score:
    """The score for a reward function that raised this error."""
    # The system and torch report a failed allocation as an `OSError` and a `RuntimeError`.
    if isinstance(error, MemoryError) or (
        isinstance(error, OSError | RuntimeError) and "allocate memory" in str(error)
    ):
        return Score(None, MEMORY, "ran out of memory (reward.memory_mb)")
    if isinstance(error, ServiceDown):
        return Score(None, INFRASTRUCTURE, f"failed: {error}")
    if isinstance(error, MegarlError):
        return Score(None, ERROR, f"failed: {error}")
    return Score(None, TIMEOUT if isinstance(error, TimeoutError) else ERROR, describe(error))


def describe(error: BaseException) -> str:
    """The error in one line, with the innermost frame outside libraries, which is likely the user's own."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if "/site-packages/" not in f.filename), frames[-1])
    return f"raised {type(error).__name__}: {error!s:.500} ({frame.filename}, line {frame.lineno})"
