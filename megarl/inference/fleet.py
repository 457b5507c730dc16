"""Keeping the servers running, and knowing which policy version each has.

    starting --> running, with dummy weights --(weight sync)--> serving
        ^                                                          |
        `------------- it died, hung or failed a sync -------------'

Only a serving server is announced to the workers, so no token is ever sampled from the wrong weights.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from megarl.config.rollout import ServersConfig
from megarl.errors import MegarlError
from megarl.processes.tasks import gather_or_cancel
from megarl.records import Endpoint

RETRY_SECONDS = 1.0
_PLACEMENT_SECONDS = 60  # allowed, beyond the server's own start, for finding it a place


class Unreachable(MegarlError):
    """The process that was called is gone. A supervisor's may come back, with its node."""


class Supervisor(Protocol):
    """What starts, watches and stops one server, wherever that runs."""

    async def start(self) -> Endpoint:
        """Start a new incarnation of the server, and wait until it answers."""

    async def watch(self) -> str | None:
        """Wait for trouble. Returns how the server ended, or None if it has been silent for too long."""

    async def stop(self) -> None: ...


class Fleet:
    """All of a run's servers. It restarts those that fail, and says which are due for weights."""

    def __init__(
        self,
        config: ServersConfig,
        supervisors: Mapping[str, Supervisor],
        announce: Callable[[list[Endpoint]], Awaitable[None]],
        notify: Callable[[str], None],
        starting: Callable[[], contextlib.AbstractAsyncContextManager[None]] = contextlib.nullcontext,
        *,
        synced: bool = True,
    ) -> None:
        """`announce` is told the serving servers whenever they change, and `notify` of each restart.

        Each start of a server is inside a block of `starting`, which may delay it. Servers that are not
        `synced` load their own weights, as a teacher's do, and serve once they have started.
        """
        self.running: dict[str, Endpoint] = {}
        self.all_started = asyncio.Event()
        if not supervisors:
            self.all_started.set()
        self._config, self._supervisors, self._synced = config, supervisors, synced
        self._announce, self._notify, self._starting = announce, notify, starting
        self._versions: dict[Endpoint, int] = {}  # of those that took the latest sync
        self._refused: dict[str, str] = {}  # why a sync failed, until the server has been stopped for it
        self._failures = Counter[str]()  # since each server last served a step
        self._busy_until = 0.0  # the end of the latest sync, or infinity during one

    @property
    def serving(self) -> list[Endpoint]:
        """The running servers that have the latest weights."""
        return [
            server
            for _, server in sorted(self.running.items())
            if server in self._versions or not self._synced
        ]

    @property
    def needs_weights(self) -> bool:
        """Whether a server is running and cannot serve until a sync."""
        return len(self.serving) < len(self.running)

    async def run(self) -> None:
        """Start the servers and keep them running. It ends only with an error."""
        await gather_or_cancel(map(self._keep, self._supervisors))

    def begin_sync(self, version: int) -> list[Endpoint]:
        """Return the running servers that lack this policy version. Silence is no hang until `end_sync`."""
        self._busy_until = float("inf")
        return [server for _, server in sorted(self.running.items()) if self._versions.get(server) != version]

    async def end_sync(self, version: int, servers: list[Endpoint], failed: Mapping[str, str]) -> None:
        """Record that `servers` were sent this version, and stop the `failed` ones so that they restart."""
        self._busy_until = time.monotonic()
        current = [server for server in self.serving if self._versions[server] == version]
        updated = [server for server in servers if server.name not in failed]
        self._versions = dict.fromkeys(current + updated, version)
        for server in servers:
            if server.name in failed and self.running.get(server.name) == server:
                del self.running[server.name]
                self._refused[server.name] = (
                    f"failed a weight sync: {failed[server.name]}\nSee logs/{server.name}.log"
                )
                with contextlib.suppress(Unreachable):
                    await self._supervisors[server.name].stop()
        await self._announce(self.serving)

    def stepped(self) -> None:
        """Note that a step has its batch, which resets the restart count of each server that is serving."""
        for server in self.serving:
            del self._failures[server.name]

    async def _keep(self, name: str) -> None:
        """Run one server, and restart it after each failure. A failure at the first start ends the run."""
        while True:
            try:
                async with self._starting():
                    await self._start(name)
                if not self._synced:
                    await self._announce(self.serving)
                cause = await self._watch(name)
            except MegarlError as error:
                if not self.all_started.is_set():
                    raise
                cause = f"failed: {error}"
            cause = self._refused.pop(name, cause)
            self.running.pop(name, None)
            await self._announce(self.serving)
            self._failures[name] += 1
            if self._failures[name] > self._config.max_restarts:
                restarts = f"{self._config.max_restarts} restarts (rollout.servers.max_restarts)"
                raise MegarlError(f"after {restarts}, {name} {cause}")
            self._notify(f"restarting {name}, which {cause.splitlines()[0]}")

    async def _start(self, name: str) -> None:
        try:
            async with asyncio.timeout(self._config.start_timeout + _PLACEMENT_SECONDS):
                while name not in self.running:
                    try:
                        self.running[name] = await self._supervisors[name].start()
                    except Unreachable:
                        if not self.all_started.is_set():
                            raise
                        await asyncio.sleep(RETRY_SECONDS)
        except TimeoutError:
            raise MegarlError(f"no node took {name} within rollout.servers.start_timeout") from None
        if len(self.running) == len(self._supervisors):
            self.all_started.set()

    async def _watch(self, name: str) -> str:
        """Wait until a server ends or hangs, and say which."""
        patience = self._config.hang_timeout
        while (cause := await self._supervisors[name].watch()) is None:
            # A server that is taking weights answers nothing either, and the sync has its own deadline.
            if time.monotonic() - patience > self._busy_until:
                return f"answered nothing for rollout.servers.hang_timeout ({patience:g} s)"
        return cause
