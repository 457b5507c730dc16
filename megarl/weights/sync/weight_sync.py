"""One weight sync from start to end: pause the servers, send the weights, verify them, and resume."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from megarl.cluster import nccl
from megarl.cluster.peers import Peers
from megarl.config.sync import PauseMode, SyncConfig
from megarl.errors import ConfigError, MegarlError
from megarl.inference.admin import AdminClient
from megarl.models import Architecture
from megarl.models.boxes import Shard
from megarl.records import Endpoint, SyncResult
from megarl.weights.inventory import Inventory
from megarl.weights.sync.broadcast import BroadcastTransport
from megarl.weights.sync.disk import DiskTransport
from megarl.weights.sync.link_thread import LinkThread
from megarl.weights.sync.outcome import Outcome, SyncTarget, healthy
from megarl.weights.sync.sharded import ShardedTransport
from megarl.weights.sync.transport import Sender, Transport
from megarl.weights.sync.verify import ChecksumVerifier, check_server_flags

_TRANSPORTS: dict[str, Callable[[Sender], Transport]] = {
    "sharded": ShardedTransport,
    "broadcast": BroadcastTransport,
    "disk": DiskTransport,
}


class WeightSync:
    """Brings servers to the learner's current weights. Each learner rank has one.

    Building it and `sync_weights` are collective over the gloo `group`. `shards` gives the weights that
    this rank holds, `host` is the rank's address, `source` the model's folder, and `scratch` a folder
    that the servers can read. With `replays_routes`, a server that would spoil routing replay is refused.
    If servers keep their weights and only some are trained, `changing` has those tensors' names.
    """

    def __init__(
        self,
        sync: SyncConfig,
        architecture: Architecture,
        shards: Callable[[], list[Shard]],
        group: dist.ProcessGroup,
        *,
        host: str,
        source: Path,
        scratch: Path,
        replays_routes: bool = False,
        changing: frozenset[str] | None = None,
    ) -> None:
        self._config, self._shards, self._replays_routes = sync, shards, replays_routes
        self._ranks = Peers(group)
        held = shards()
        inventory = Inventory.collect(self._ranks, architecture, held)
        device = held[0].view.device
        if problems := sync.problems_on(device.type):
            raise ConfigError(problems)
        self._sender = Sender(
            sync=sync,
            architecture=architecture,
            ranks=self._ranks,
            inventory=inventory,
            device=device,
            host=host,
            source=source,
            scratch=scratch,
            link_thread=LinkThread(sync.timeout),
            changing=changing,
        )
        self._transport = _TRANSPORTS[sync.transport](self._sender)
        self._verifier = None if self._transport.checks_arrival else ChecksumVerifier(self._sender)
        self._known: dict[Endpoint, SyncTarget] = {}  # the servers with which first contact has been made

    def sync_weights(self, version: int, servers: list[Endpoint]) -> SyncResult:
        """Bring all these servers to the learner's weights, as `version`. One that fails stays paused.

        Every rank gets the same result, or the same `MegarlError` if a restart would not help.
        """
        started = time.monotonic()
        self._forget_older_incarnations(servers)
        new = [SyncTarget(AdminClient(s, self._config.timeout)) for s in servers if s not in self._known]
        self._known |= {target.endpoint: target for target in new}
        targets = [self._known[endpoint] for endpoint in servers]
        for target in targets:
            target.outcome = Outcome()
        if targets:
            self._update(version, targets, new, self._shards())
        return self._conclude(targets, started)

    def close(self) -> None:
        """Release every link. Not collective, so that it is safe after an error."""
        for endpoint in list(self._known):
            self._forget(endpoint)
        self._sender.link_thread.close()

    def _update(
        self, version: int, servers: list[SyncTarget], new: list[SyncTarget], shards: Sequence[Shard]
    ) -> None:
        """The phases of a sync. A server that fails in one is left out of the rest."""
        if self._verifier:
            self._verifier.expect(shards)
        with self._transport.staged(version, shards):
            if new:
                self._first_contact(version, new, shards)
            self._sender.on_rank0(servers, lambda server: _pause(server, self._config.pause))
            self._transport.send(version, servers, shards)
            if self._verifier:
                self._sender.on_rank0(servers, self._verifier.verify)
            self._sender.on_rank0(self._healthy_everywhere(servers), lambda server: _resume(server, version))

    def _first_contact(self, version: int, servers: list[SyncTarget], shards: Sequence[Shard]) -> None:
        """Check new servers' flags, pause them, and connect to them."""

        def admit(server: SyncTarget) -> None:
            flags = server.admin.server_info()
            check_server_flags(flags, self._config.transport, replay=self._replays_routes)
            server.tp_size = flags["tp_size"]
            _pause(server, "abort")  # whatever it is running or has cached is not this run's
            server.admin.end_weight_update(missing_ok=True)  # a failed update leaves its session open

        self._sender.on_rank0(servers, admit)
        self._transport.connect(servers, shards)
        if self._verifier and (connected := self._healthy_everywhere(servers)):
            self._verifier.trial_fill(connected, lambda: self._transport.send(version, connected, shards))

    def _healthy_everywhere(self, servers: list[SyncTarget]) -> list[SyncTarget]:
        """The servers for which no rank has recorded a fault. Collective."""
        by_rank = self._ranks.all_gather({server.endpoint.name for server in healthy(servers)})
        return [server for server in servers if all(server.endpoint.name in names for names in by_rank)]

    def _conclude(self, servers: list[SyncTarget], started: float) -> SyncResult:
        """Merge all ranks' outcomes into one result, and forget the servers that failed. Collective."""
        mine = [server.outcome for server in servers]
        reports = self._ranks.all_gather((mine, time.monotonic() - started))
        outcomes = {
            server.endpoint: self._verdict([theirs[number] for theirs, _ in reports])
            for number, server in enumerate(servers)
        }
        for endpoint, outcome in outcomes.items():
            if outcome.failure:
                self._forget(endpoint)
        for endpoint, outcome in outcomes.items():
            if outcome.fatal:
                raise MegarlError(f"{endpoint.name} cannot take the learner's weights: {outcome.failure}")
        metrics = {
            "sync/bytes": float(sum(outcome.received for outcome in outcomes.values())),
            "sync/seconds": max(seconds for _, seconds in reports),
        }
        failed = {endpoint.name: outcome.failure for endpoint, outcome in outcomes.items() if outcome.failure}
        return SyncResult(metrics, failed)

    def _verdict(self, outcomes: list[Outcome]) -> Outcome:
        """Merge the ranks' outcomes for one server. The result's `failure` is the whole message."""
        faults = [outcome for outcome in outcomes if outcome.reason]
        if not faults:
            return outcomes[0]
        # `max` returns the first of equals. That is rank 0's, which has the server's own account.
        worst = max(faults, key=lambda outcome: (outcome.fatal, outcome.failure is not None))
        if self._sender.link == "nccl" and any(outcome.link_failure for outcome in faults):
            return replace(worst, failure=f"{str(worst.reason).rstrip('.')}. {nccl.WAY_OUT}")
        return replace(worst, failure=worst.reason)

    def _forget_older_incarnations(self, servers: list[Endpoint]) -> None:
        """Release the links to servers that have since restarted under the same name."""
        names = {endpoint.name for endpoint in servers}
        for endpoint in list(self._known):
            if endpoint.name in names and endpoint not in servers:
                self._forget(endpoint)

    def _forget(self, endpoint: Endpoint) -> None:
        del self._known[endpoint]
        self._transport.forget(endpoint)
        if self._verifier:
            self._verifier.forget(endpoint)


def _pause(server: SyncTarget, mode: PauseMode) -> None:
    if server.pause is None:  # a new server has been paused since first contact
        server.pause = mode
        server.admin.pause_generation(mode)


def _resume(server: SyncTarget, version: int) -> None:
    """Let a verified server generate again. After an abort its version moves only once its cache is empty."""
    if server.pause == "abort":
        server.admin.flush_cache()
    server.admin.update_weight_version(version)
    server.admin.continue_generation()
    server.pause = None
