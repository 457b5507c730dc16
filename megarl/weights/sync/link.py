"""The link: a process group of learner ranks and one server's ranks, apart from both sides' own groups.

A server may die or hang at any time, and the learner must outlive it. So every wait here has a deadline,
and every failure becomes a `LinkError` that closes this link alone.
"""

import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megarl.cluster import nccl
from megarl.config.sync import LinkKind

_BROKEN = "link-broken"  # a key of the store, set by a rank that gives up on an NCCL link
_WATCH_SECONDS = 0.5
_LATE = "the transfer did not end within sync.timeout"

type Address = tuple[str, int]


def host_store(host: str, timeout: float) -> tuple[dist.Store, Address]:
    """Start a TCP store. Dropping the last reference to it wakes all who wait on it, with an error."""
    # The socket is opened here, as torch's own would listen on every interface.
    listener = socket.create_server((host, 0), family=_family(host), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, (host, port)


def join_store(address: Address, timeout: float) -> dist.Store:
    return dist.TCPStore(*address, timeout=timedelta(seconds=timeout))


def own_address_for(address: Address) -> str:
    """This machine's address on the network that leads to `address`. No packet is sent.

    `GLOO_SOCKET_IFNAME` is no guide: a server that others started may have set it for its own ranks.
    """
    with socket.socket(_family(address[0]), socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


class LinkError(RuntimeError):
    """A link's peer is dead, silent or unreachable. The link is closed, and cannot be used again."""


class Pending(NamedTuple):
    """A send or receive that has been started, for `Link.wait`."""

    work: dist.Work
    staging: tuple[torch.Tensor, torch.Tensor] | None = None  # a host buffer, and where its contents belong


class Link:
    """Carries tensors on `device` between its ranks: by NCCL, or by gloo through host memory.

    Use it from one thread, within a `phase`. Only `cancel` is for other threads.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        *,
        kind: LinkKind,
        host: str,
        device: torch.device,
        timeout: float,
    ) -> None:
        """Build the group. Gloo waits here for the other ranks, up to `timeout`; NCCL does in `connect`."""
        self.device, self._store, self._nccl = device, store, kind == "nccl"
        self.failure: str | None = None
        self._staged = not self._nccl and device != torch.device("cpu")
        self._deadline = time.monotonic() + timeout
        self._group: Any = None
        with self._attempt():
            if self._nccl:
                self._group = nccl.make_group(store, rank, size, device, timeout)
            else:
                self._group = _gloo_group(store, rank, size, host, timeout)

    @contextmanager
    def phase(self, deadline: float) -> Iterator[None]:
        """A block whose calls on the link must end by `deadline`, a time of `time.monotonic`."""
        self._deadline, over = deadline, threading.Event()
        if self._nccl:
            threading.Thread(target=self._watch, args=(over,), name="link-watch", daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def connect(self) -> None:
        """Join all ranks in one communicator. Without this NCCL would build one for each pair of ranks."""
        if self._nccl:
            with self._attempt():
                self._group.eager_connect_single_device(self.device)
            # That returns at once. NCCL must have finished before this GPU starts on another link.
            self.wait([self.broadcast(torch.zeros(1, dtype=torch.uint8, device=self.device))])

    def send(self, tensor: torch.Tensor, peer: int) -> Pending:
        with self._attempt():
            return Pending(self._group.send([self._outgoing(tensor)], peer, 0))

    def broadcast(self, tensor: torch.Tensor) -> Pending:
        """Start a broadcast from rank 0.

        Over gloo it can only send: there it serves the `broadcast` transport, whose receivers are SGLang's.
        """
        with self._attempt():
            return Pending(self._group.broadcast(self._outgoing(tensor), 0))

    def receive(self, tensor: torch.Tensor, peer: int) -> Pending:
        with self._attempt():
            buffer = _host_buffer(tensor) if self._staged else tensor
            return Pending(self._group.recv([buffer], peer, 0), (buffer, tensor) if self._staged else None)

    def wait(self, operations: Iterable[Pending]) -> None:
        """Wait for operations to end, and copy to the device what was received in host memory."""
        for work, staging in operations:
            with self._attempt():
                if self._nccl:
                    self._poll(work)
                else:  # gloo takes a limit of 0 ms for no limit
                    work.wait(timedelta(seconds=max(self._deadline - time.monotonic(), 0.01)))
                if staging:
                    buffer, tensor = staging
                    tensor.copy_(buffer)

    def cancel(self, reason: str) -> None:
        """Make the link's next call, or an NCCL wait that is under way, raise a `LinkError`."""
        self.failure = self.failure or reason

    def close(self) -> None:
        """Release the group, without waiting for its peers."""
        group, self._group = self._group, None
        if group is not None and self._nccl:
            if self.failure:  # gloo's peers would see their sockets close, but NCCL's see nothing
                with suppress(RuntimeError):
                    self._store.set(_BROKEN, "")
            with suppress(RuntimeError):
                group.abort()

    def _outgoing(self, tensor: torch.Tensor) -> torch.Tensor:
        return _host_buffer(tensor).copy_(tensor) if self._staged else tensor

    def _poll(self, work: dist.Work) -> None:
        """Wait for NCCL's work in a way that a deadline or `cancel` can end, as `work.wait` cannot."""
        while not work.is_completed():
            self._check()
            time.sleep(1e-4)
        work.wait()
        self._check()  # work that was aborted looks complete

    def _check(self) -> None:
        if self.failure or time.monotonic() > self._deadline:
            raise RuntimeError(self.failure or _LATE)

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        """Guard a call on the group: any failure closes the link and becomes a `LinkError`."""
        try:
            self._check()
            yield
        except RuntimeError as error:
            self.cancel(_LATE if time.monotonic() > self._deadline else str(error).partition("\n")[0])
            self.close()
            raise LinkError(self.failure) from None

    def _watch(self, over: threading.Event) -> None:
        """Notice the deadline, or a peer that has given up, even while the link's thread is blocked."""
        while not over.wait(_WATCH_SECONDS):
            if self.failure:
                # The link's thread has had one interval to close the link itself. If it has not, it may be
                # waiting for the GPU, behind an NCCL kernel that only an abort ends.
                if group := self._group:
                    with suppress(RuntimeError):
                        group.abort()
                return
            try:
                self._check()
                if self._store.check([_BROKEN]):
                    self.cancel("another rank has given up on the link")
            except RuntimeError as error:  # the learner drops the store when it gives up on a server
                self.cancel(str(error).partition("\n")[0])


def _host_buffer(tensor: torch.Tensor) -> torch.Tensor:
    """Room for a tensor on its way through gloo. torch reuses pinned memory, so its pages fault only once."""
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)


def _gloo_group(store: dist.Store, rank: int, size: int, host: str, timeout: float) -> Any:
    """A gloo group that listens on `host` alone."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
    options._timeout, options._threads = timedelta(seconds=timeout), 1
    return dist.ProcessGroupGloo(store, rank, size, options)
