"""Calling a user's reward function with the arguments that it names."""

import asyncio
import inspect
import math
import traceback
from typing import Any

from megarl.config.data import RewardConfig
from megarl.errors import MegarlError
from megarl.importing import import_object
from megarl.prompts.files import Prompt, PromptFile

_ALWAYS_GIVEN = ("prompt", "response", "truncated")


class RewardFunction:
    """A function, plain or async, of `prompt`, `response`, `truncated`, `label` or any column."""

    def __init__(self, config: RewardConfig, label_key: str) -> None:
        self._config, self._label_key = config, label_key
        self._function = import_object(config.function)
        try:
            parameters = inspect.signature(self._function).parameters.values()
        except (TypeError, ValueError):
            raise MegarlError(f"{config.function} is not a Python function") from None
        self._wants_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if any(p.kind is p.POSITIONAL_ONLY for p in parameters):
            raise MegarlError(f"{config.function} must accept its arguments by name")

    def problems(self, file: PromptFile) -> list[str]:
        """The arguments that it needs and that some row of the file cannot give."""
        needed = [n for n, p in self._named.items() if p.default is p.empty and n not in _ALWAYS_GIVEN]
        return [
            f"it takes `{name}`, but {where}" + ("; set data.label_key" if name == "label" else "")
            for name in needed
            if (where := file.lacks(self._label_key if name == "label" else name))
        ]

    async def __call__(self, prompt: Prompt, response: str, truncated: bool) -> float:
        offered = {**prompt.row, "prompt": prompt.content, "response": response, "truncated": truncated}
        if self._label_key in prompt.row:
            offered["label"] = prompt.row[self._label_key]
        arguments = {name: value for name, value in offered.items() if self._wants_all or name in self._named}
        who = f"{self._config.function}, on prompt {prompt.id!r},"
        try:
            async with asyncio.timeout(self._config.timeout) as deadline:
                value = await self._call(arguments)
        except (Exception, SystemExit) as error:
            if deadline.expired():
                raise MegarlError(f"{who} ran past reward.timeout ({self._config.timeout:g} s)") from None
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{frame.filename}, line {frame.lineno}"
            raise MegarlError(f"{who} raised {type(error).__name__}: {error} ({place})") from error
        try:
            if math.isfinite(value):
                return float(value)
        except (TypeError, ValueError):
            pass
        raise MegarlError(f"{who} returned {value!r:.80}, which is not a finite number")

    async def _call(self, arguments: dict[str, Any]) -> Any:
        if inspect.iscoroutinefunction(self._function):
            return await self._function(**arguments)
        value = await asyncio.to_thread(self._function, **arguments)
        return await value if inspect.isawaitable(value) else value
