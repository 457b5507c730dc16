"""The interface between `WeightSync` and the transports that move its bytes."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from megarl.cluster.peers import Peers
from megarl.config.sync import LinkKind, SyncConfig
from megarl.models import Architecture
from megarl.models.boxes import Shard
from megarl.records import Endpoint
from megarl.weights.inventory import Inventory
from megarl.weights.sync.link_thread import LinkThread
from megarl.weights.sync.outcome import SyncTarget, for_each


@dataclass(frozen=True)
class Sender:
    """What a transport knows of the learner rank that it runs on."""

    sync: SyncConfig
    architecture: Architecture
    ranks: Peers
    inventory: Inventory
    device: torch.device  # where this rank's weights are
    host: str  # the address at which servers reach this rank
    source: Path  # the model's folder
    scratch: Path  # a folder that the servers can read
    link_thread: LinkThread
    changing: frozenset[str] | None = None  # all that a server needs more than once; None: every tensor

    @property
    def link(self) -> LinkKind:
        return self.sync.link_on(self.device.type)

    @property
    def bucket_bytes(self) -> int:
        """FP8 halves a bucket, which leaves room for the codes that are made to fill it."""
        return max(int(self.sync.bucket_mb * 2**20) // (2 if self.inventory.quantised else 1), 1)

    @property
    def copies(self) -> dict[str, str]:
        """Tensors to send under a second name, as {second name: the learner's name}.

        Some of SGLang's models keep an LM head of their own even if it is tied. The others skip the name.
        """
        names = self.architecture.names
        return {names.head: names.embedding} if self.architecture.tied else {}

    def on_rank0(self, servers: Iterable[SyncTarget], action: Callable[[SyncTarget], None]) -> None:
        """Act on all healthy servers at once from rank 0, which alone calls them. Not collective."""
        if self.ranks.is_rank0:
            for_each(servers, action)


class Transport(Protocol):
    """A way to move the learner's weights into paused servers. It never pauses or resumes one.

    All methods but `forget` are collective over the learner's ranks. A server's fault is not raised: it
    goes into that server's outcome, on whichever rank saw it.
    """

    checks_arrival: bool  # it proves by itself that the weights arrived; if not, `ChecksumVerifier` does

    def staged(self, version: int, shards: Sequence[Shard]) -> AbstractContextManager[None]:
        """A block around one whole sync, for the work that need not keep a server paused."""

    def connect(self, servers: list[SyncTarget], shards: Sequence[Shard]) -> None:
        """Make first contact with servers. What that sets up lasts until `forget`."""

    def send(self, version: int, servers: list[SyncTarget], shards: Sequence[Shard]) -> None:
        """Give connected servers all the weights."""

    def forget(self, endpoint: Endpoint) -> None:
        """Release what is kept for a server, if anything is."""
