"""The `sharded` transport: each learner rank sends each server rank the boxes that both hold.

Nothing is gathered, and no side holds a second model. The learner cannot know how SGLang has sharded and
fused the model, so at first contact each server rank reports the boxes that it needs, and each learner
rank plans its own messages from those. The plan lasts as long as the server does.

Three channels are in use. Commands go from learner rank 0 by HTTP (commander.py) to a custom weight loader
in each server rank (receiver.py). Lists and replies go through a TCP store that rank 0 hosts. Weights go
over the link, a process group of all learner ranks and one server's ranks (link.py, wire.py).

    learner                                     each server rank
                        first contact
    rank 0      --- store: tensors' shapes -->
    rank 0      --- HTTP:  trace ------------>  traces `load_weights` (tracing.py)
    rank 0      <-- store: boxes needed ------
    every rank  plans its messages (messages.py)
    rank 0      --- store: schedule --------->
                         every sync
    rank 0      --- HTTP:  update ----------->
    every rank  <-- store: arrived -----------  both ends open the link, the first time
    every rank  === link:  buckets ==========>  checks each, and copies it into its parameters
    rank 0      <-- store: bytes, or error ---
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

import torch

from megarl.models.boxes import Shard
from megarl.records import Endpoint
from megarl.weights.plan import Planner
from megarl.weights.sync.commander import Commander
from megarl.weights.sync.link import Address, Link, LinkError, join_store
from megarl.weights.sync.link_thread import LinkThreadStuck
from megarl.weights.sync.messages import SyncMessage, decode_needs, due, plan_messages
from megarl.weights.sync.outcome import Outcome, SyncTarget, healthy
from megarl.weights.sync.probes import Probe, take_probes
from megarl.weights.sync.protocol import arrived_key
from megarl.weights.sync.transport import Sender
from megarl.weights.sync.wire import Delivery, one_thread, send_all


class ShardedTransport:
    """Sends weights point to point from the ranks that hold them, densely or as deltas."""

    checks_arrival = True  # tracing proves coverage, and the receivers check every bucket

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._streams: dict[Endpoint, _Stream] = {}
        self._commanders: dict[Endpoint, Commander] = {}  # on rank 0
        self._base: list[Shard] = []  # for deltas, a copy of the weights as they were last sent
        self._base_version: int | None = None
        self._probes: list[Probe] = []

    @contextmanager
    def staged(self, version: int, shards: Sequence[Shard]) -> Iterator[None]:
        """Take FP8's probes. Once the servers have resumed, copy the weights as the next delta's base."""
        if self._sender.inventory.quantised:
            self._probes = take_probes(self._sender.ranks, shards, version)
        yield
        if self._sender.sync.delta and version != self._base_version:
            self._base = self._base or [Shard(s.box, torch.empty_like(s.view, dtype=s.dtype)) for s in shards]
            for old, new in zip(self._base, shards, strict=True):
                old.view.copy_(new.part(new.box).detach())
            self._base_version = version

    def connect(self, servers: list[SyncTarget], shards: Sequence[Shard]) -> None:
        """Learn which boxes each server rank needs, and plan the messages that bring them."""
        sender, ranks = self._sender, self._sender.ranks
        traced: dict[str, tuple[Address, list[bytes]]] = {}  # by name, a server's store and its ranks' needs

        def trace(server: SyncTarget) -> None:
            commander = self._commanders[server.endpoint] = Commander(sender, server)
            traced[server.endpoint.name] = commander.address, commander.trace()

        sender.on_rank0(servers, trace)
        traced = ranks.broadcast(traced)
        held = {shard.box.name for shard in shards}
        for endpoint in (server.endpoint for server in servers if server.endpoint.name in traced):
            address, encoded = traced[endpoint.name]
            needs = [decode_needs(data, held) for data in encoded]
            planner = Planner(sender.inventory.holdings, turn=len(self._streams))
            messages = plan_messages(
                planner, sender.inventory.tensors, ranks.rank, needs, sender.bucket_bytes, sender.changing
            )
            self._streams[endpoint] = _Stream(sender, address, len(needs), messages)
            by_rank = ranks.gather(messages)
            if ranks.is_rank0:
                self._commanders[endpoint].post_schedule([message for part in by_rank for message in part])

    def send(self, version: int, servers: list[SyncTarget], shards: Sequence[Shard]) -> None:
        """Send to all servers at once. Those that another's failure held up start over from first contact."""
        while servers:
            ready = self._open_sessions(servers)
            self._transfer(version, ready, shards)
            servers = self._held_up(ready)
            if servers:
                self._reconnect(servers, shards)

    def forget(self, endpoint: Endpoint) -> None:
        if stream := self._streams.pop(endpoint, None):
            with suppress(LinkThreadStuck):  # reported by the sync that met it, or else by the next
                self._sender.link_thread.run(stream.close)
        self._commanders.pop(endpoint, None)

    def _open_sessions(self, servers: list[SyncTarget]) -> list[SyncTarget]:
        """Open SGLang's update sessions. Returns the servers that have one, the same on every rank."""
        self._sender.on_rank0(servers, lambda server: server.admin.begin_weight_update())
        ready = self._sender.ranks.broadcast({server.endpoint.name for server in healthy(servers)})
        return [server for server in servers if server.endpoint.name in ready]

    def _transfer(self, version: int, servers: list[SyncTarget], shards: Sequence[Shard]) -> None:
        """Send from the link thread, while rank 0's main thread commands the servers to receive."""
        streams = [self._streams[server.endpoint] for server in servers]
        for stream in streams:
            stream.updates += 1
            if stream.version != self._base_version:
                stream.version = None  # the server missed a sync, so no delta would fit

        def command(server: SyncTarget) -> None:
            stream = self._streams[server.endpoint]
            commander = self._commanders[server.endpoint]
            commander.update(version, stream.version, stream.updates, stream.partial, self._probes)

        wait_until_sent = self._sender.link_thread.start(lambda: self._send_buckets(streams, shards))
        self._sender.on_rank0(servers, command)
        for server, stream in zip(servers, streams, strict=True):
            with server.recording_faults():
                wait_until_sent()
                stream.raise_failure()
                stream.version = version

    def _send_buckets(self, streams: list["_Stream"], shards: Sequence[Shard]) -> None:
        """Open the links, in the same order on every rank, and send on all. Runs on the link thread."""
        deadline = time.monotonic() + self._sender.sync.timeout
        deliveries = []
        with one_thread(), ExitStack() as phases:
            for stream in streams:
                if link := stream.open(deadline):
                    phases.enter_context(link.phase(deadline))
                    base = None if stream.version is None else self._base
                    deliveries.append(Delivery(link, due(stream.messages, stream.partial), base))
            send_all(deliveries, self._sender.ranks.size, shards)

    def _held_up(self, servers: list[SyncTarget]) -> list[SyncTarget]:
        """The servers that lost only their links, while another server failed by itself. Collective.

        All links share one order, so a server that hangs in a transfer makes the others' links time out too.
        """
        if len(servers) < 2:
            return []
        by_rank = self._sender.ranks.all_gather([server.outcome for server in servers])
        on_rank0 = by_rank[0]  # only rank 0 hears of a server's own failure
        any_fatal = any(outcome.fatal for outcomes in by_rank for outcome in outcomes)
        if any_fatal or not any(outcome.failure for outcome in on_rank0):
            return []
        return [
            server
            for number, server in enumerate(servers)
            if not on_rank0[number].failure and any(outcomes[number].link_failure for outcomes in by_rank)
        ]

    def _reconnect(self, servers: list[SyncTarget], shards: Sequence[Shard]) -> None:
        """Replace broken links. The servers are still paused, perhaps with a session left open."""
        for server in servers:
            self.forget(server.endpoint)
            server.outcome = Outcome()
        self._sender.on_rank0(servers, lambda server: server.admin.end_weight_update(missing_ok=True))
        self.connect(servers, shards)


class _Stream:
    """One learner rank's link to one server, and the messages that it sends there in each update."""

    def __init__(self, sender: Sender, address: Address, receivers: int, messages: list[SyncMessage]) -> None:
        self._sender, self._receivers, self.messages = sender, receivers, messages
        self._store = join_store(address, sender.sync.timeout)
        self._link: Link | None = None
        self._failure: str | None = None
        self.version: int | None = None  # what this link last delivered, if a delta may build on that
        self.updates = 0  # since first contact

    @property
    def partial(self) -> bool:
        """Whether this update leaves out frozen tensors. A failed first update ends the stream."""
        return self._sender.changing is not None and self.updates > 1

    def open(self, deadline: float) -> Link | None:
        """Wait until the server is ready to receive, and connect the first time. None if that fails."""
        sender, ranks = self._sender, self._sender.ranks
        try:
            # If the server fails meanwhile, rank 0 drops the store, which ends this wait.
            self._store.wait([arrived_key(self.updates)], timedelta(seconds=_seconds_until(deadline)))
            if self._link is None:
                self._link = Link(
                    self._store,
                    ranks.rank,
                    ranks.size + self._receivers,
                    kind=sender.link,
                    host=sender.host,
                    device=sender.device,
                    timeout=_seconds_until(deadline),
                )
                with self._link.phase(deadline):
                    self._link.connect()
        except RuntimeError as error:
            self._failure = "could not connect: " + str(error).partition("\n")[0]
            self.close()
            return None
        return self._link

    def raise_failure(self) -> None:
        """Raise a `LinkError` if connecting or sending has failed."""
        if failure := self._failure or (self._link and self._link.failure):
            raise LinkError(f"the link of learner rank {self._sender.ranks.rank}: {failure}")

    def close(self) -> None:
        if self._link:
            self._link.close()


def _seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.01)  # torch takes 0 for no limit
