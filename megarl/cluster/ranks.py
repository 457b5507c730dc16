"""The learner's ranks as torchrun started them, and how they agree on things."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from megarl.cluster.launcher import RENDEZVOUS_VARIABLE
from megarl.config.schema import Config
from megarl.errors import MegarlError
from megarl.processes.network import LOOPBACK, address_towards, gloo_settings


class Ranks:
    """Creating it joins the default process group."""

    def __init__(self, config: Config) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.local_rank, self.local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        self.leader, self.timeout = self.rank == 0, config.cluster.timeout
        self.host = self._find_host(config)
        os.environ.update(gloo_settings(self.host))
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")  # SGLang's default; both ends of a sync must agree
        if config.run.device == "cuda":
            if (found := torch.cuda.device_count()) < self.local_size:
                raise MegarlError(
                    f"run.device is cuda, and this node has {self.local_size} learner ranks but {found} GPUs"
                )
            torch.cuda.set_device(self.local_rank)
        timeout = timedelta(seconds=config.cluster.timeout)
        self._store = self._meet(timeout)
        backend = "nccl" if config.run.device == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=self._store, rank=self.rank, world_size=self.size, timeout=timeout
        )
        # Control messages use gloo, so that NCCL's watchdog never sees a long wait.
        self.group: Any = dist.new_group(backend="gloo", timeout=timeout)

    def decide[T](self, decision: Callable[[], T]) -> T:
        """What `decision` returns on rank 0, which alone calls it."""
        box: list[Any] = [decision() if self.leader else None]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.group)
        return box[0]

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, in order."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def barrier(self) -> None:
        dist.barrier(self.group)

    def first_to_fail(self) -> bool:
        """True on only one rank. The others' errors are usually echoes of its own."""
        try:
            return self._store.add("failures", 1) == 1
        except RuntimeError:  # the store went with torchrun
            return True

    def _find_host(self, config: Config) -> str:
        """Loopback, unless some part of the run is on another machine."""
        if self.size > self.local_size:
            return address_towards(os.environ["MASTER_ADDR"])
        for peer in (config.cluster.ray_address, *config.rollout.servers.urls):
            if peer:
                return address_towards(urlsplit(peer if "//" in peer else f"//{peer}").hostname or peer)
        return address_towards(socket.gethostname()) if config.cluster.server_nodes else LOOPBACK

    def _meet(self, timeout: timedelta) -> dist.Store:
        store: dist.Store
        if path := os.environ.get(RENDEZVOUS_VARIABLE):
            store = dist.FileStore(path, -1)
            store.set_timeout(timeout)
        else:
            store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        # The store outlives a restart, with the addresses of the ranks that died.
        return dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
