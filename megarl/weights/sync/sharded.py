"""The `sharded` transport: each learner rank sends each server rank the boxes that both hold."""

import base64
import json
import os
import pickle
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch

from megarl.boxes import Box, Shard
from megarl.errors import MegarlError
from megarl.records import Endpoint
from megarl.weights.plan import Planner, some
from megarl.weights.sync.flags import LOADER
from megarl.weights.sync.link import Address, Link, host_store, join_store
from megarl.weights.sync.receiver import PROTOCOL
from megarl.weights.sync.schedule import Message, decode, decode_needs, encode, plan_messages
from megarl.weights.sync.server import Server, ServerFailure, background, for_each
from megarl.weights.sync.transport import Sender
from megarl.weights.sync.wire import one_thread, send_all

_REPLY_WAIT = timedelta(seconds=10)  # the ranks reply before SGLang does, so this is only for the network


class Sharded:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._streams: dict[Endpoint, _Stream] = {}
        self._commanders: dict[Endpoint, _Commander] = {}  # on the leader
        self._base: list[Shard] = []  # for deltas, the weights as they were last sent
        self._base_version: int | None = None

    def update(self, version: int, servers: list[Server], shards: Sequence[Shard]) -> None:
        if strangers := [server for server in servers if server.endpoint not in self._streams]:
            self._meet(strangers, shards)
        known = [server for server in servers if server.endpoint in self._streams]
        with one_thread():
            for_each(known, lambda server: self._update_one(version, server, shards))
        if self._sender.sync.delta and version != self._base_version:
            self._base = self._base or [Shard(box, torch.empty_like(view)) for box, view in shards]
            for old, new in zip(self._base, shards, strict=True):
                old.view.copy_(new.view.detach())
            self._base_version = version

    def forget(self, endpoint: Endpoint) -> None:
        if stream := self._streams.pop(endpoint, None):
            stream.close()
        self._commanders.pop(endpoint, None)

    def _meet(self, servers: list[Server], shards: Sequence[Shard]) -> None:
        """Learn each server's layout, and make the plan that lasts as long as the server does."""
        sender, ranks = self._sender, self._sender.ranks
        layouts: dict[str, tuple[Address, list[bytes]]] = {}

        def trace(server: Server) -> None:
            commander = self._commanders[server.endpoint] = _Commander(sender)
            layouts[server.endpoint.name] = commander.address, commander.trace(server)

        if ranks.leads:
            for_each(servers, trace)
        layouts = ranks.from_leader(layouts)
        held = {shard.box.name for shard in shards}
        # Servers are served at once, so they share the bucket.
        limit = sender.bucket_bytes // max(len(self._streams) + len(layouts), 1)
        for endpoint in (server.endpoint for server in servers if server.endpoint.name in layouts):
            address, encoded = layouts[endpoint.name]
            needs = [decode_needs(data, held) for data in encoded]
            planner = Planner(sender.inventory.holdings, turn=len(self._streams))
            messages = plan_messages(planner, sender.inventory.tensors, ranks.rank, needs, limit)
            self._streams[endpoint] = _Stream(sender, address, len(needs), messages)
            everyones = ranks.to_leader(messages)
            if ranks.leads:
                self._commanders[endpoint].post([message for part in everyones for message in part])

    def _update_one(self, version: int, server: Server, shards: Sequence[Shard]) -> None:
        stream = self._streams[server.endpoint]
        stream.updates += 1
        base_version = stream.version if stream.version == self._base_version else None
        with background() as pool:
            sending = pool.submit(stream.send, shards, None if base_version is None else self._base)
            if commander := self._commanders.get(server.endpoint):
                try:
                    commander.update(server, version, base_version, stream.updates)
                except BaseException:
                    commander.close()
                    raise
            if problem := sending.result():
                raise ServerFailure(f"sending from learner rank {self._sender.ranks.rank}: {problem}")
        stream.version = version


class _Stream:
    """One learner rank's way to one server."""

    def __init__(self, sender: Sender, address: Address, receivers: int, messages: list[Message]) -> None:
        self._sender, self._receivers, self._messages = sender, receivers, messages
        self._store = join_store(address, sender.sync.timeout)
        self._link: Link | None = None
        self.version: int | None = None
        self.updates = 0

    def send(self, shards: Sequence[Shard], base: Sequence[Shard] | None) -> str | None:
        """Returns what went wrong. An exception would keep the link's sockets open, and its peers waiting."""
        sender, ranks = self._sender, self._sender.ranks
        try:
            # Up to three phases come first. If one of them fails, the leader closes the store.
            self._store.wait([f"arrived/{self.updates}"], timedelta(seconds=4 * sender.sync.timeout))
            if self._link is None:
                size, timeout = ranks.size + self._receivers, sender.sync.timeout
                self._link = Link(
                    self._store, ranks.rank, size, host=sender.host, device=sender.device, timeout=timeout
                )
                self._link.connect_all()
            send_all(self._link, ranks.size, self._messages, shards, base)
        except RuntimeError as error:
            self.close()
            return str(error).partition("\n")[0]
        return None

    def close(self) -> None:
        if self._link:
            self._link.close()


class _Commander:
    """The leader's dealings with the receivers in one server: commands by HTTP, replies through a store."""

    def __init__(self, sender: Sender) -> None:
        self._sender, self._receivers = sender, 0
        self._store: Any
        self._store, self.address = host_store(sender.host, sender.sync.timeout)

    def trace(self, server: Server) -> list[bytes]:
        """The boxes that each of the server's ranks needs."""
        sender, settings = self._sender, server.settings()
        if LOADER not in (settings["custom_weight_loader"] or ()):
            raise MegarlError(
                f"sync.transport: sharded needs megarl installed on it, and the flag "
                f"--custom-weight-loader {LOADER}; `broadcast` and `disk` need neither"
            )
        self._receivers = settings["tp_size"]
        self._store.set("tensors", encode(list(sender.inventory.tensors.values())))
        server.pause()
        server.end_abandoned_session()
        command = {"action": "trace", "protocol": PROTOCOL, "host": self.address[0], "port": self.address[1]}
        sizes = {"senders": sender.ranks.size, "receivers": self._receivers}
        with server.session():
            limits = {"timeout": sender.sync.timeout, "bucket_bytes": sender.bucket_bytes}
            replies = self._ask(server, command | sizes | limits)
        _check_layout(sender, replies)
        return [encode(reply["needs"]) for reply in replies]

    def post(self, messages: list[Message]) -> None:
        for receiver in range(self._receivers):
            theirs = [message for message in messages if message.receiver == receiver]
            self._store.set(f"schedule/{receiver}", encode(theirs))

    def update(self, server: Server, version: int, base: int | None, number: int) -> None:
        self._store.delete_key(f"arrived/{number - 1}")
        server.pause()
        with server.session():
            replies = self._ask(
                server, {"action": "update", "version": version, "base": base, "number": number}
            )
        server.outcome.received = sum(reply["bytes"] for reply in replies)
        server.resume(version)

    def close(self) -> None:
        self._store = None

    def _ask(self, server: Server, command: dict[str, Any]) -> list[dict[str, Any]]:
        ranks, phase = range(self._receivers), command["action"]
        payloads = ([(json.dumps(command | {"rank": rank}), _NoTensor())] for rank in ranks)
        server.call(
            "update_weights_from_tensor",
            serialized_named_tensors=[base64.b64encode(pickle.dumps(load)).decode() for load in payloads],
            load_format=LOADER,
            selector="target",
            flush_cache=False,
        )
        keys = [f"reply/{rank}" for rank in ranks]
        try:
            self._store.wait(keys, _REPLY_WAIT)
        except RuntimeError:
            where = f"{self.address[0]}:{self.address[1]}"
            raise ServerFailure(f"{phase}: not every rank replied; can it reach {where}?") from None
        replies = [decode(data) for data in self._store.multi_get(keys)]
        for key in keys:
            self._store.delete_key(key)
        if errors := [
            f"rank {rank}: {reply['error']}" for rank, reply in enumerate(replies) if "error" in reply
        ]:
            # A loader that cannot be traced will be no different after a restart.
            raise (MegarlError if phase == "trace" else ServerFailure)(f"{phase}: {some(errors)}")
        return replies


class _NoTensor:
    """Unpickles as an empty tensor. With Megatron imported, the pickle of a real one kills SGLang."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return torch.nn.Parameter, ()


def _check_layout(sender: Sender, replies: list[dict[str, Any]]) -> None:
    cumem = os.environ.get("NCCL_CUMEM_ENABLE", "1")
    for reply in replies:
        if "refusal" in reply:
            raise MegarlError(reply["refusal"])
        if reply["device"] != sender.device.type:
            raise MegarlError(
                f"it runs on {reply['device']}, the learner on {sender.device.type}; use `disk`"
            )
        if sender.device.type == "cuda" and reply["cumem"] != cumem:
            raise MegarlError(
                f"set NCCL_CUMEM_ENABLE={cumem} for it, as the learner has; NCCL hangs otherwise"
            )
    needs = (need for reply in replies for need in reply["needs"])
    read: Counter[str] = Counter()
    for box in {Box(name, tuple(start), tuple(shape)) for name, start, shape in needs}:
        read[box.name] += box.numel
    shapes = sender.architecture.hf_shapes.items()
    if skipped := [name for name, shape in shapes if read[name] < Box.whole(name, shape).numel]:
        raise MegarlError(f"its model skips all or part of {some(skipped)}; is it the learner's model?")
