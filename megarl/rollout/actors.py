"""The rollout side's Ray actors: the controller, the workers and the servers' supervisors.

Each is a thin subclass of a plain class that knows nothing of Ray. The controller reaches the other two
through stand-ins that have the plain classes' signatures.
"""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from megarl.algorithms.advantages import ADVANTAGES
from megarl.cluster.placement import Places, live_nodes
from megarl.cluster.resources import check_resources, reserving
from megarl.config.rollout import ServersConfig
from megarl.config.schema import POLICY_POOL, Config
from megarl.data.tokenizer import import_without_torch
from megarl.inference.external import ExternalServer, external_endpoints
from megarl.inference.fleet import Supervisor
from megarl.inference.server import NodeShare, ServerProcess, ServerSpec
from megarl.inference.spanning import SpanningServer
from megarl.models import Architecture
from megarl.processes.startup import settle
from megarl.records import Endpoint
from megarl.rollout.controller import Controller
from megarl.rollout.remote import CONTROLLER, RayStore, Remote, forward, is_ready
from megarl.rollout.server_actor import ServerActor
from megarl.rollout.worker import Worker

# An actor's concurrent calls. Each group in flight is one, and a pause must never queue behind them.
_UNLIMITED = 1_000_000


def start_actors(
    config: Config, architecture: Architecture, specs: dict[str, ServerSpec], places: Places
) -> tuple[Any, Callable[[], None]]:
    """Begin to start all the actors. `specs` has the policy's servers, and the teachers'.

    Returns the controller's handle, with which they live, and a function that waits for the controller.
    """

    spec = specs[POLICY_POOL]

    def actor(kind: type, name: str, arguments: tuple[Any, ...], **options: Any) -> Any:
        remote = ray.remote(kind).options(name=name, **{"max_concurrency": _UNLIMITED} | options)
        return remote.remote(spec.logs / f"{name}.log", Path.cwd(), *arguments)

    nodes = {node["NodeID"]: node["Resources"] for node in live_nodes()}
    learner_nodes = [at["scheduling_strategy"].node_id for at in places.beside_learner]
    check_resources(config.resources, config.rollout, config.run.device, nodes, learner_nodes)
    reserved = config.resources
    homes = [reserving(reserved.worker, at) for at in places.beside_learner]
    # A supervisor restarts when its node returns. It has several threads, so that `stop` can end a `watch`.
    lasting = {"max_restarts": -1, "max_concurrency": 4}
    servers = {
        name: [
            actor(ServerActor, f"{name}.supervisor-{n}", (name, specs[pool]), **lasting | at)
            for n, at in enumerate(reserving(reserved.server, part) for part in parts)
        ]
        for pool, members in places.servers.items()
        for name, parts in ((f"{pool}-{number}", parts) for number, parts in enumerate(members))
    }
    workers = {
        f"worker-{number}": actor(_WorkerActor, f"worker-{number}", (config, architecture, spec.model), **at)
        for number, at in zip(range(config.rollout.workers), itertools.cycle(homes))
    }
    external = [
        (each, spec.servers)
        for each in external_endpoints(POLICY_POOL, spec.servers.urls)
        if config.generates
    ]
    for pool, teacher in config.teacher.pools.items():
        external += [(each, teacher.servers) for each in external_endpoints(pool, teacher.urls)]
    arguments = config, workers, servers, external
    home = reserving(reserved.controller, places.beside_learner[0])
    controller = actor(_ControllerActor, CONTROLLER, arguments, **home)
    remote: Remote[Controller] = Remote(CONTROLLER, controller)
    return controller, functools.partial(remote.get, remote.submit(Controller.start))


def close_controller(handle: Any, seconds: float) -> None:
    """Have the controller end its episodes, and wait up to so many seconds. Its errors are not raised."""
    controller: Remote[Controller] = Remote(CONTROLLER, handle)
    is_ready(controller.submit(Controller.close), seconds)


class RemoteWorker(Remote[Worker], Worker):
    """A stand-in for a `Worker` in another process. It has none of a worker's state."""

    start = forward(Worker.start)
    close = forward(Worker.close)
    pause = forward(Worker.pause)
    drain = forward(Worker.drain)
    resume = forward(Worker.resume)
    set_servers = forward(Worker.set_servers)
    counts = forward(Worker.counts)
    notices = forward(Worker.notices)
    collect = forward(Worker.collect)
    evaluate = forward(Worker.evaluate)
    demonstrate = forward(Worker.demonstrate)
    pack = forward(Worker.pack)
    examples = forward(Worker.examples)
    expert_load = forward(Worker.expert_load)
    dump = forward(Worker.dump)
    unfinished = forward(Worker.unfinished)
    save = forward(Worker.save)


class RemoteSupervisor(Remote[ServerProcess]):
    """A stand-in for a `ServerProcess` on the node where its server runs."""

    async def meeting_point(self) -> str:
        return await self.call_blocking(ServerProcess.meeting_point)

    async def start(self, part: NodeShare | None = None) -> Endpoint:
        return await self.call_blocking(ServerProcess.start, part)

    async def watch(self) -> str | None:
        return await self.call_blocking(ServerProcess.watch)

    async def stop(self) -> None:
        await self.call_blocking(ServerProcess.stop)


def _runs_user_code(config: Config) -> bool:
    """Whether a worker imports any of the user's functions. Rewards have processes of their own."""
    return bool(
        config.agent.enabled
        or config.rollout.function
        or config.filter.function
        or config.algorithm.advantage not in ADVANTAGES
    )


class _WorkerActor(Worker):
    def __init__(
        self, log: Path, directory: Path, config: Config, architecture: Architecture, model: Path
    ) -> None:
        settle(log, directory)
        if not _runs_user_code(config):
            import_without_torch()
        super().__init__(config, architecture, model, RayStore(), self._ask_controller)

    async def _ask_controller(self) -> float:
        controller: Remote[Controller] = Remote.named(CONTROLLER)
        return await controller.call(Controller.reserve_sandbox)


class _ControllerActor(Controller):
    def __init__(
        self,
        log: Path,
        directory: Path,
        config: Config,
        workers: dict[str, Any],
        servers: dict[str, list[Any]],
        external: list[tuple[Endpoint, ServersConfig]],
    ) -> None:
        settle(log, directory)
        supervisors: dict[str, Supervisor] = {e.name: ExternalServer(e, servers) for e, servers in external}
        for name, handles in servers.items():
            parts = [RemoteSupervisor(name, handle) for handle in handles]
            supervisors[name] = SpanningServer(parts) if len(parts) > 1 else parts[0]
        super().__init__(
            config, [RemoteWorker(name, handle) for name, handle in workers.items()], supervisors
        )
