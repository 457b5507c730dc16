"""The `broadcast` transport: SGLang's own route, on which every server rank receives every tensor."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
import torch.distributed as dist

from megarl.boxes import Box, Shard
from megarl.errors import MegarlError
from megarl.records import Endpoint
from megarl.weights.formats.safetensors import ITEMSIZE, Entry
from megarl.weights.gather import Gather
from megarl.weights.plan import buckets
from megarl.weights.sync.link import Link, host_store
from megarl.weights.sync.server import Server, ServerFailure, background, for_each
from megarl.weights.sync.transport import Sender
from megarl.weights.sync.witnesses import Witnesses, copies


class Broadcast:
    def __init__(self, sender: Sender) -> None:
        self._sender, self._witnesses = sender, Witnesses(sender)
        self._groups: dict[Endpoint, _Group] = {}  # on the leader, which SGLang wants as the only sender
        tensors, originals = sender.inventory.tensors, copies(sender)
        entries = [*tensors.values(), *(tensors[old]._replace(name=new) for new, old in originals.items())]
        # SGLang wants whole tensors, each aligned for its type.
        self._buckets = [
            sorted(bucket, key=lambda entry: -ITEMSIZE[entry.dtype])
            for bucket in buckets(entries, lambda entry: entry.nbytes, sender.bucket_bytes)
        ]
        boxes = [[Box.whole(originals.get(name, name), shape) for name, _, shape in b] for b in self._buckets]
        self._gather = Gather(sender.ranks, sender.inventory, {0: boxes})

    def update(self, version: int, servers: list[Server], shards: Sequence[Shard]) -> None:
        self._witnesses.update(version, servers, shards, partial(self._deliver, shards))

    def forget(self, endpoint: Endpoint) -> None:
        self._witnesses.forget(endpoint)
        if group := self._groups.pop(endpoint, None):
            group.close()

    def _deliver(self, shards: Sequence[Shard], servers: list[Server]) -> None:
        for_each(servers, self._begin)
        for number, tensors in enumerate(self._gather.run(shards)):
            flat = torch.cat([tensor.view(-1).view(torch.uint8) for tensor in tensors]).to(
                self._sender.device
            )
            for_each(servers, partial(self._send, self._buckets[number], flat))
        for_each(servers, lambda server: server.call("end_weight_update"))

    def _begin(self, server: Server) -> None:
        if server.endpoint not in self._groups:
            self._groups[server.endpoint] = _Group(
                self._sender, server, self._witnesses.sizes[server.endpoint]
            )
        server.call("begin_weight_update", selector="target")

    def _send(self, entries: list[Entry], flat: torch.Tensor, server: Server) -> None:
        self._groups[server.endpoint].send(server, entries, flat)
        server.outcome.received += flat.nbytes * self._witnesses.sizes[server.endpoint]


class _Group:
    """The leader as rank 0, and one server's ranks."""

    def __init__(self, sender: Sender, server: Server, receivers: int) -> None:
        self._endpoint, self._name, device = server.endpoint, f"megarl-{uuid.uuid4().hex}", sender.device
        self._store, (host, port) = host_store(sender.host, sender.sync.timeout)
        store = self._store
        for prefix in (self._name, f"{self._name}/", f"{device.type}/"):  # as torch adds them on the server
            store = dist.PrefixStore(prefix, store)
        with background() as pool:
            joining = pool.submit(
                server.call,
                "init_weights_update_group",
                master_address=host,
                master_port=port,
                rank_offset=1,
                world_size=1 + receivers,
                group_name=self._name,
                backend="gloo" if device.type == "cpu" else "nccl",
            )
            try:
                self._link = Link(store, 0, 1 + receivers, host=host, device=device, timeout=server.timeout)
            except RuntimeError as error:
                joining.result()  # the server's account comes first
                raise ServerFailure(f"init_weights_update_group: {error}") from None
            joining.result()

    def send(self, server: Server, entries: list[Entry], flat: torch.Tensor) -> None:
        names, dtypes, shapes = zip(*entries, strict=True)
        # The request goes first, since NCCL's first broadcast does not return until the server joins it.
        with background() as pool:
            request = pool.submit(
                server.call,
                "update_weights_from_distributed",
                names=names,
                dtypes=dtypes,
                shapes=shapes,
                group_name=self._name,
                load_format="flattened_bucket",
                selector="target",
                flush_cache=False,
            )
            try:
                sending = self._link.broadcast(flat)
                request.result()
                self._link.wait([sending])
            except RuntimeError as error:
                raise ServerFailure(f"broadcast: {error}") from None

    def close(self) -> None:
        # The server goes first, if it is alive: gloo would otherwise wait out a broadcast that it refused.
        with suppress(ServerFailure, MegarlError):
            Server(self._endpoint, timeout=2).call("destroy_weights_update_group", group_name=self._name)
        self._link.close()
