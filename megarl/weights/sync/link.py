"""A process group that joins learner ranks to one server's ranks, apart from both sides' own groups."""

import os
import socket
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

type Address = tuple[str, int]


def host_store(host: str, timeout: float) -> tuple[dist.Store, Address]:
    """A store that listens on `host` alone. Dropping it wakes all who wait on it, with an error."""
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
    """Whatever `GLOO_SOCKET_IFNAME` says: a server that others started has it for its own ranks."""
    with socket.socket(_family(address[0]), socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


class Link:
    """Gloo on a CPU, NCCL on a GPU. A dead or silent peer is a `RuntimeError`, and the link is then spent."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, *, host: str, device: torch.device, timeout: float
    ) -> None:
        self.device, self._timeout = device, timeout
        self._group: Any
        if device.type == "cpu":
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
            options._timeout, options._threads = timedelta(seconds=timeout), 1
            self._group = dist.ProcessGroupGloo(store, rank, size, options)
        else:
            self._group = _nccl_group(store, rank, size, device)

    def connect_all(self) -> None:
        """Collective. Without it NCCL would build a communicator for each pair of ranks."""
        if self.device.type == "cuda":
            self._group.eager_connect_single_device(self.device)

    def send(self, tensor: torch.Tensor, peer: int) -> dist.Work:
        return self._group.send([tensor], peer, 0)

    def receive(self, tensor: torch.Tensor, peer: int) -> dist.Work:
        return self._group.recv([tensor], peer, 0)

    def broadcast(self, tensor: torch.Tensor) -> dist.Work:
        return self._group.broadcast(tensor, 0)

    def wait(self, works: Iterable[dist.Work]) -> None:
        deadline = time.monotonic() + self._timeout
        for work in works:
            # Waiting on unfinished NCCL work would block this rank's stream, and with it the other links.
            while self.device.type == "cuda" and not work.is_completed():
                if time.monotonic() > deadline:
                    raise RuntimeError(f"no progress within {self._timeout:g} s")
                time.sleep(1e-4)
            work.wait()

    def close(self) -> None:
        if self._group is not None and self.device.type == "cuda":
            self._group.abort()
        self._group = None


def _nccl_group(store: Any, rank: int, size: int, device: torch.device) -> object:
    """The implementation that torch picks for "nccl", since SGLang's end of a broadcast gets that one."""
    torch.cuda.set_device(device)
    legacy = os.environ.get("TORCH_DIST_USE_NCCL2") == "0" or not hasattr(dist, "ProcessGroupNCCL2")
    kind = getattr(dist, "ProcessGroupNCCL" if legacy else "ProcessGroupNCCL2")
    options = kind.Options()
    options._timeout = timedelta(days=1)  # the watchdog ends the process, so `Link.wait` keeps the deadline
    return kind(store, rank, size, options) if legacy else kind(store, rank, size, options, device)
