"""The `broadcast` transport: SGLang's built-in update, in which every server rank receives every tensor.

SGLang wants one sender and whole tensors. So learner rank 0 gathers a bucket of them at a time, and
broadcasts it to each server in turn. The servers need none of megarl's code.
"""

import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import chain, groupby

import torch
import torch.distributed as dist

from megarl.cluster import nccl
from megarl.errors import MegarlError
from megarl.inference.admin import AdminClient, ServerFailure
from megarl.models import Architecture
from megarl.models.boxes import Box, Shard
from megarl.records import Endpoint
from megarl.weights.formats.safetensors import ITEMSIZE, TensorSpec
from megarl.weights.gather import Gather
from megarl.weights.plan import buckets
from megarl.weights.sync.link import Link, host_store
from megarl.weights.sync.link_thread import LinkThreadStuck
from megarl.weights.sync.outcome import SyncTarget, background, healthy
from megarl.weights.sync.transport import Sender

_HOST = torch.device("cpu")


class BroadcastTransport:
    """Gathers whole tensors on rank 0, and broadcasts them to each server over a process group."""

    checks_arrival = False

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._groups: dict[Endpoint, _UpdateGroup] = {}  # on rank 0
        tensors, copies = sender.inventory.tensors, sender.copies
        specs = [*tensors.values(), *(tensors[old]._replace(name=new) for new, old in copies.items())]
        # The widest types come first in a bucket, so that each tensor in it is aligned for its type.
        units = _inseparable(specs, sender.architecture)
        self._buckets = [
            sorted(chain(*bucket), key=lambda spec: -ITEMSIZE[spec.dtype])
            for bucket in buckets(units, lambda unit: sum(spec.nbytes for spec in unit), sender.bucket_bytes)
        ]
        boxes = [
            [Box.whole(copies.get(spec.name, spec.name), spec.shape) for spec in bucket]
            for bucket in self._buckets
        ]
        self._gather = Gather(sender.ranks, sender.inventory, {0: boxes})

    def staged(self, version: int, shards: Sequence[Shard]) -> AbstractContextManager[None]:
        return nullcontext()

    def connect(self, servers: list[SyncTarget], shards: Sequence[Shard]) -> None:
        if not self._sender.ranks.is_rank0:
            return
        for server in healthy(servers):  # in turn, as the one link thread opens each group
            with server.recording_faults():
                group = self._groups[server.endpoint] = _UpdateGroup(self._sender, server)
                group.connect()

    def send(self, version: int, servers: list[SyncTarget], shards: Sequence[Shard]) -> None:
        sender = self._sender
        device = sender.device if sender.link == "nccl" else _HOST
        sender.on_rank0(servers, lambda server: server.admin.begin_weight_update())
        # Every rank takes part in the gather to its end, and only rank 0 is given buckets.
        for number, tensors in enumerate(self._gather.run(shards)):
            if targets := healthy(servers):
                flat = torch.cat([tensor.view(-1).view(torch.uint8) for tensor in tensors])
                self._send_bucket(targets, self._buckets[number], flat.to(device))
        sender.on_rank0(servers, lambda server: server.admin.end_weight_update())

    def forget(self, endpoint: Endpoint) -> None:
        if group := self._groups.pop(endpoint, None):
            group.close()

    def _send_bucket(self, servers: list[SyncTarget], specs: list[TensorSpec], flat: torch.Tensor) -> None:
        """Broadcast a bucket to one server after another. Each loads it while the next receives it."""
        requests: dict[SyncTarget, Future[None]] = {}
        with background(len(servers)) as pool:
            for server in servers:
                group = self._groups[server.endpoint]
                with server.recording_faults():
                    self._sender.link_thread.check()
                    requests[server] = pool.submit(group.request, specs)
                    self._sender.link_thread.run(partial(group.broadcast, flat))
            for server, request in requests.items():
                with server.recording_faults():
                    request.result()
                    server.outcome.received += flat.nbytes * server.tp_size


class _UpdateGroup:
    """The process group of learner rank 0 and one server's ranks. SGLang builds the server's end."""

    def __init__(self, sender: Sender, server: SyncTarget) -> None:
        self._sender, self._server, self._size = sender, server, 1 + server.tp_size
        self._name = f"megarl-{uuid.uuid4().hex}"
        self._store, self._address = host_store(sender.host, sender.sync.timeout)
        self._link: Link | None = None

    def connect(self) -> None:
        """Build both ends at once, as each waits for the other. NCCL itself compares their versions."""
        thread = self._sender.link_thread
        thread.check()
        backend = nccl.backend_name() if self._sender.link == "nccl" else "gloo"
        wait_until_open = thread.start(self._open_link)
        with self._server.recording_faults():
            self._server.admin.init_weights_update_group(self._name, self._address, self._size, backend)
        wait_until_open()

    def request(self, specs: list[TensorSpec]) -> None:
        """Have the server receive a bucket and load it. If it does not, end the broadcast that waits."""
        assert self._link is not None
        try:
            self._server.admin.update_weights_from_distributed(self._name, specs)
        except (ServerFailure, MegarlError) as error:
            self._link.cancel(str(error))
            self._close_on_server()  # or a gloo broadcast would wait out its whole timeout
            raise

    def broadcast(self, flat: torch.Tensor) -> None:
        """Send a bucket to the server's ranks. Runs on the link thread."""
        assert self._link is not None
        with self._link.phase(time.monotonic() + self._sender.sync.timeout):
            self._link.wait([self._link.broadcast(flat)])

    def close(self) -> None:
        self._close_on_server()
        if self._link:
            with suppress(LinkThreadStuck):  # reported by the sync that met it, or else by the next
                self._sender.link_thread.run(self._link.close)

    def _open_link(self) -> None:
        """Build our end, on the link thread. Gloo connects here, and NCCL in the first broadcast."""
        sender, store = self._sender, self._store
        # Buckets are gathered in host memory. SGLang's gloo moves them to its GPUs by itself.
        device, device_prefix = (sender.device, "cuda/") if sender.link == "nccl" else (_HOST, "cpu/")
        for prefix in (self._name, f"{self._name}/", device_prefix):  # as torch adds them on the server
            store = dist.PrefixStore(prefix, store)
        self._link = Link(
            store,
            0,
            self._size,
            kind=sender.link,
            host=sender.host,
            device=device,
            timeout=sender.sync.timeout,
        )

    def _close_on_server(self) -> None:
        """Ask the server to destroy its end. It may be dead or hung, so the wait is short."""
        with suppress(ServerFailure, MegarlError):
            AdminClient(self._server.endpoint, timeout=2).destroy_weights_update_group(self._name)


def _inseparable(specs: list[TensorSpec], architecture: Architecture) -> list[list[TensorSpec]]:
    """Group the tensors that must share a bucket. Most are alone."""
    blocks: dict[str, object] = {
        part.box.name: placed
        for key, layout in architecture.megatron_tensors.items()
        if (placed := architecture.block_of(key)) and placed.block.loaded_together
        for part in layout.parts
    }
    return [list(unit) for _, unit in groupby(specs, lambda spec: blocks.get(spec.name, spec.name))]
