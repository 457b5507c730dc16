"""A server that someone else has started: `rollout.servers.urls`."""

import asyncio
import contextlib
import os
import time
from dataclasses import replace

from megarl.config.rollout import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, ServersConfig
from megarl.errors import MegarlError
from megarl.inference.admin import answers, is_ready, with_capacity
from megarl.records import Endpoint

_PROBE_SECONDS = 2  # short, so that a lost server is out of service before requests use up their retries


def external_endpoints(pool: str, urls: list[str]) -> list[Endpoint]:
    """The endpoints of a pool of servers that were started elsewhere, with keys from the environment."""
    keys = os.environ.get(API_KEY_VARIABLE, "none"), os.environ.get(ADMIN_KEY_VARIABLE, "")
    return [Endpoint(f"{pool}-{number}", url.rstrip("/"), *keys) for number, url in enumerate(urls)]


class ExternalServer:
    """The supervisor of a server that megarl can neither start nor stop."""

    def __init__(self, endpoint: Endpoint, config: ServersConfig) -> None:
        self._endpoint, self._config = endpoint, config
        self._stopped = asyncio.Event()

    async def start(self) -> Endpoint:
        """Wait until the server is ready, and return it as a new incarnation."""
        deadline = time.monotonic() + self._config.start_timeout
        while not await asyncio.to_thread(is_ready, self._endpoint):
            if time.monotonic() > deadline:
                raise MegarlError(f"{self._endpoint.url} was not ready within rollout.servers.start_timeout")
            await asyncio.sleep(0.5)
        self._stopped.clear()
        # It may have been restarted. A new incarnation is sent all the weights, whatever it had before.
        self._endpoint = replace(self._endpoint, incarnation=self._endpoint.incarnation + 1)
        return await asyncio.to_thread(with_capacity, self._endpoint, self._config.start_timeout)

    async def watch(self) -> str | None:
        """Probe the server until it fails or `stop` is called. Returns the cause, or None if it has hung."""
        try:
            while await asyncio.to_thread(answers, self._endpoint, self._config.hang_timeout):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stopped.wait(), _PROBE_SECONDS)
                    break
        except TimeoutError:
            return None
        return f"stopped answering at {self._endpoint.url}"

    async def stop(self) -> None:
        """End `watch`. The server itself goes on running."""
        self._stopped.set()
