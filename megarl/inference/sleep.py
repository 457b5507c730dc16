"""Putting colocated servers to sleep and waking them, through SGLang's release and resume of its memory.

A release unmaps GPU memory and keeps its addresses, so CUDA graphs and the weight sync's plan stay valid.
What the memory held is lost.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping

from megarl.inference.admin import AdminClient, ServerFailure
from megarl.inference.fleet import Supervisor, Unreachable
from megarl.processes.tasks import gather_or_cancel
from megarl.records import Endpoint, Resident

# SGLang's tag for each part of a server's memory, and the least that a server holds when it has that part.
_PARTS = {"weights": Resident.WEIGHTS, "kv_cache": Resident.EVERYTHING, "cuda_graph": Resident.EVERYTHING}


class ColocatedServers:
    """All the servers that share the learner's GPUs. They begin asleep, with none started.

    Give the `Fleet` its `supervisors` and `starting`. A server measures the free memory as it starts, and
    takes most of it, so it may start only while the learner sleeps, and the learner waits for it to finish.
    """

    def __init__(self, supervisors: Mapping[str, Supervisor], timeout: float) -> None:
        """A server that takes more than `timeout` seconds to sleep or wake is stopped."""
        self.supervisors = {name: _Sleeper(each, timeout) for name, each in supervisors.items()}
        self._awake = asyncio.Event()
        self._starts: set[asyncio.Event] = set()  # each is set when its start has ended

    @contextlib.asynccontextmanager
    async def starting(self) -> AsyncIterator[None]:
        """Wait for the servers' turn, and keep it from ending during the block."""
        while not self._awake.is_set():
            await self._awake.wait()
        self._starts.add(ended := asyncio.Event())
        try:
            yield
        finally:
            self._starts.remove(ended)
            ended.set()

    async def keep(self, resident: Resident) -> None:
        """Have every server hold just this much. No request may be in flight, unless that is everything."""
        self._awake.clear()
        for ended in list(self._starts):
            await ended.wait()
        await gather_or_cancel(server.keep(resident) for server in self.supervisors.values())
        if resident is Resident.EVERYTHING:
            self._awake.set()


class _Sleeper:
    """A supervisor whose server also sleeps and wakes. If it cannot, it is stopped, which frees its GPUs."""

    def __init__(self, supervisor: Supervisor, timeout: float) -> None:
        self._supervisor, self._timeout = supervisor, timeout
        self._endpoint: Endpoint | None = None
        self._failure: str | None = None

    async def start(self) -> Endpoint:
        self._endpoint = self._failure = None
        self._endpoint = await self._supervisor.start()
        return self._endpoint

    async def watch(self) -> str | None:
        ending = await self._supervisor.watch()
        return ending and (f"{self._failure}\nIt was {ending}" if self._failure else ending)

    async def stop(self) -> None:
        self._endpoint = None
        await self._supervisor.stop()

    async def keep(self, resident: Resident) -> None:
        if self._endpoint:
            try:
                return await asyncio.to_thread(_hold, AdminClient(self._endpoint, self._timeout), resident)
            except ServerFailure as error:
                self._failure = f"failed to {'sleep' if resident is Resident.NOTHING else 'wake'}: {error}"
        # With no endpoint there may still be a process, of a start that ran out of time.
        with contextlib.suppress(Unreachable):  # a server ends with its supervisor
            await self.stop()


def _hold(admin: AdminClient, resident: Resident) -> None:
    """Release and resume a server's parts. SGLang skips those that are already as asked."""
    if unwanted := [tag for tag, least in _PARTS.items() if resident < least]:
        admin.flush_cache()  # unlike a release, this waits for the scheduler to become idle
        admin.release_memory_occupation(unwanted)
    if wanted := [tag for tag, least in _PARTS.items() if resident >= least]:
        admin.resume_memory_occupation(wanted)
