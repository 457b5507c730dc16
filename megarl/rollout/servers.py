"""All of a run's servers, as the controller sees them: the policy's fleet, and one for each teacher."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence

from megarl.config.rollout import ServersConfig
from megarl.config.schema import POLICY_POOL, Config
from megarl.inference.fleet import Fleet, Supervisor
from megarl.inference.sleep import ColocatedServers
from megarl.processes.tasks import gather_or_cancel
from megarl.records import Endpoint
from megarl.rollout.worker import Worker


class Fleets:
    """A server's name is its pool's and a number, as in `server-0` and `teacher-0`."""

    def __init__(
        self,
        config: Config,
        supervisors: Mapping[str, Supervisor],
        workers: Sequence[Worker],
        notify: Callable[[str], None],
    ) -> None:
        self._workers, self._total = workers, len(supervisors)
        own = {name: each for name, each in supervisors.items() if _pool(name) in config.own_servers}
        self.colocated = ColocatedServers(own if config.cluster.colocate else {}, config.sync.timeout)
        supervisors = {**supervisors, **self.colocated.supervisors}

        def fleet(pool: str, servers: ServersConfig) -> Fleet:
            members = {name: each for name, each in supervisors.items() if _pool(name) == pool}
            sleeps = config.cluster.colocate and pool in config.own_servers
            starting = self.colocated.starting if sleeps else contextlib.nullcontext
            announce = functools.partial(self._announce, pool)
            return Fleet(servers, members, announce, notify, starting, synced=pool == POLICY_POOL)

        self.policy = fleet(POLICY_POOL, config.rollout.servers)
        self._all = [self.policy, *(fleet(name, each.servers) for name, each in config.teacher.pools.items())]

    @property
    def summary(self) -> str:
        return f"{sum(len(fleet.running) for fleet in self._all)} of {self._total} servers up"

    async def run(self) -> None:
        """Start all servers and keep them running."""
        await gather_or_cancel(fleet.run() for fleet in self._all)

    async def started(self) -> None:
        for fleet in self._all:
            await fleet.all_started.wait()

    def stepped(self) -> None:
        for fleet in self._all:
            fleet.stepped()

    async def _announce(self, pool: str, servers: list[Endpoint]) -> None:
        await gather_or_cancel(worker.set_servers(servers, pool) for worker in self._workers)


def _pool(name: str) -> str:
    return name.rpartition("-")[0]
