"""Asking an HTTP service for a reward."""

import asyncio
import os
import random
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from megarl.config.data import RewardConfig
from megarl.errors import MegarlError
from megarl.rewards.scores import ServiceDown

FIRST_BACKOFF_SECONDS = 0.5


class Service:
    """The client of an HTTP service that gives rewards or runs code."""

    def __init__(self, url: str, config: RewardConfig) -> None:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise MegarlError(f"{url!r} is not an HTTP address")
        self._url, self._retries, self._headers = url, config.retries, {}
        if variable := config.token_variable:
            if not os.environ.get(variable):
                raise MegarlError(f"reward.token_variable is {variable}, which is not set")
            self._headers["Authorization"] = f"Bearer {os.environ[variable]}"
        self._session: aiohttp.ClientSession | None = None

    async def post(self, body: dict[str, Any]) -> Any:
        """POST JSON and return the reply, retrying after a broken connection or reply, a 5xx, 408 or 429.

        It has no deadline of its own: `reward.timeout` covers all attempts.
        """
        self._session = self._session or aiohttp.ClientSession(
            headers=self._headers, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
        )
        for attempt in range(self._retries + 1):
            if attempt:
                await asyncio.sleep(FIRST_BACKOFF_SECONDS * 2 ** (attempt - 1) * random.uniform(0.5, 1.5))
            try:
                async with self._session.post(self._url, json=body, allow_redirects=False) as reply:
                    if reply.status == 200:
                        return await reply.json(content_type=None)
                    cause = f"HTTP {reply.status}: {await reply.text(errors='replace'):.200}"
                    if reply.status < 500 and reply.status not in (408, 429):
                        raise MegarlError(f"attempt {attempt + 1} at {self._url} gave {cause}")
            except (aiohttp.ClientError, ValueError) as error:
                cause = f"{type(error).__name__}: {error}"
        raise ServiceDown(f"attempt {attempt + 1} at {self._url} gave {cause}")


def remote_reward(url: str, config: RewardConfig) -> Callable[..., Awaitable[Any]]:
    """A reward function that sends each response to `url`, and returns the service's answer."""
    service = Service(url, config)

    async def reward(prompt: Any, response: str, truncated: bool, label: Any = None, **row: Any) -> Any:
        return await service.post(
            {"prompt": prompt, "response": response, "label": label, "truncated": truncated, "row": row}
        )

    return reward
