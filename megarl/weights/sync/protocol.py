"""The commands and replies between the learner and a server's receivers, in the `sharded` transport.

All are JSON. Learner and server may run different releases, so a change here needs a new protocol
version and a stored sample in tests/weights. sharded.py shows the order of the exchange.
"""

from typing import Literal, NotRequired, TypedDict, final

from megarl.config.sync import LinkKind
from megarl.models.boxes import Box

# The protocol's version, by the learner's device. 2 adds what GPUs need: a choice of link, the name of the
# NCCL back end, and a first broadcast that proves the connection. CPUs go on with servers that know only 1.
PROTOCOLS = {"cpu": 1, "cuda": 2}
# 3 adds updates that leave out frozen tensors, and FP8 with its probes. Only a run that uses one asks for it.
NEWEST_PROTOCOL = 3


class TraceCommand(TypedDict):
    """At first contact: trace the model's loader, and report the boxes that this rank needs."""

    action: Literal["trace"]
    protocol: int
    device: NotRequired[str]  # the learner's, "cpu" or "cuda"; since protocol 2
    link: NotRequired[LinkKind]  # since protocol 2; gloo before
    host: str  # of the learner's store
    port: int
    senders: int  # the learner's ranks
    receivers: int  # the server's ranks
    timeout: float
    bucket_bytes: int
    rank: int  # of the server rank that gets this command


class UpdateCommand(TypedDict):
    """At each sync: receive this rank's messages over the link."""

    action: Literal["update"]
    version: int
    base: int | None  # the version that deltas build on; None: every message is dense
    number: int  # counts the updates since first contact, from 1
    partial: NotRequired[bool]  # only the messages of round 0 and later come; since protocol 3
    rank: int


@final
class TraceReply(TypedDict):
    """A rank's answer to `TraceCommand`: its boxes, and what both ends of the link must have in common."""

    needs: list[Box]  # JSON brings each back as a plain list
    device: str
    backend: NotRequired[str | None]  # `nccl.identity()`, or None over gloo; since protocol 2
    cumem: str  # its NCCL_CUMEM_ENABLE


@final
class UpdateReply(TypedDict):
    """A rank's answer to `UpdateCommand`, once every message has passed its checksum."""

    bytes: int


@final
class ErrorReply(TypedDict):
    """A command failed on this rank."""

    error: str
    link_failed: NotRequired[bool]  # if so, the cause may lie with another rank


@final
class RefusalReply(TypedDict):
    """This server can never hold the learner's weights."""

    refusal: str


type ReceiverCommand = TraceCommand | UpdateCommand
type ReceiverReply = TraceReply | UpdateReply | ErrorReply | RefusalReply

# The keys of the store that learner rank 0 hosts for each server.
TENSORS_KEY = "tensors"  # from the learner: every tensor's name, dtype and shape, the embedding first
PROBES_KEY = "probes"  # from the learner, with FP8: this update's probes; since protocol 3


def schedule_key(rank: int) -> str:
    """From the learner: the messages that this server rank receives in every update."""
    return f"schedule/{rank}"


def arrived_key(number: int) -> str:
    """From the server: it has the command for this update, so the learner may start sending."""
    return f"arrived/{number}"


def reply_key(rank: int) -> str:
    """From the server: this rank's reply to the latest command."""
    return f"reply/{rank}"
