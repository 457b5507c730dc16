"""Learner rank 0's side of the `sharded` handshake: it commands a server's receivers and reads replies."""

import json
import os
import pickle
from collections import Counter
from datetime import timedelta
from typing import Any, cast

import torch

from megarl.cluster import nccl
from megarl.errors import MegarlError, abbreviate
from megarl.inference.admin import ServerFailure
from megarl.models.boxes import Box
from megarl.weights.sync.flags import LOADER
from megarl.weights.sync.link import LinkError, host_store
from megarl.weights.sync.messages import SyncMessage, decode, encode
from megarl.weights.sync.outcome import SyncTarget
from megarl.weights.sync.probes import Probe
from megarl.weights.sync.protocol import (
    NEWEST_PROTOCOL,
    PROBES_KEY,
    PROTOCOLS,
    TENSORS_KEY,
    ReceiverCommand,
    ReceiverReply,
    TraceCommand,
    TraceReply,
    UpdateCommand,
    UpdateReply,
    arrived_key,
    reply_key,
    schedule_key,
)
from megarl.weights.sync.transport import Sender

_REPLY_WAIT = timedelta(seconds=10)  # the ranks reply before SGLang does, so this is only for the network


class Commander:
    """Sends commands to one paused server's ranks by HTTP, and hosts the store in which they reply."""

    def __init__(self, sender: Sender, server: SyncTarget) -> None:
        self._sender, self._server, self._admin = sender, server, server.admin
        self._receivers = range(server.tp_size)
        self._store: Any
        self._store, self.address = host_store(sender.host, sender.sync.timeout)

    def trace(self) -> list[bytes]:
        """Ask each rank for the boxes that it needs, and return them encoded. Refuses an unfit server."""
        sender = self._sender
        needs_newest = sender.changing is not None or sender.inventory.quantised
        self._store.set(TENSORS_KEY, encode(list(sender.inventory.tensors.values())))
        commands: list[ReceiverCommand] = [
            TraceCommand(
                action="trace",
                protocol=NEWEST_PROTOCOL if needs_newest else PROTOCOLS[sender.device.type],
                device=sender.device.type,
                link=sender.link,
                host=self.address[0],
                port=self.address[1],
                senders=sender.ranks.size,
                receivers=len(self._receivers),
                timeout=sender.sync.timeout,
                bucket_bytes=sender.bucket_bytes,
                rank=rank,
            )
            for rank in self._receivers
        ]
        self._admin.begin_weight_update()
        replies = cast(list[TraceReply], self._ask(commands))
        self._admin.end_weight_update()
        _check_link(sender, replies)
        _check_nothing_skipped(sender, replies)
        return [encode(reply["needs"]) for reply in replies]

    def post_schedule(self, messages: list[SyncMessage]) -> None:
        """Leave each server rank its share of all learner ranks' messages, to read at the first update."""
        for receiver in self._receivers:
            theirs = [message for message in messages if message.receiver == receiver]
            self._store.set(schedule_key(receiver), encode(theirs))

    def update(self, version: int, base: int | None, number: int, partial: bool, probes: list[Probe]) -> None:
        """Have the server receive its `number`-th update in the session that is open, and close that."""
        commands: list[ReceiverCommand] = [
            UpdateCommand(
                action="update", version=version, base=base, number=number, partial=partial, rank=rank
            )
            for rank in self._receivers
        ]
        try:
            self._store.delete_key(arrived_key(number - 1))
            if probes:
                self._store.set(PROBES_KEY, encode(probes))
            # The ranks give up on the link after one timeout, and then need time to say so.
            replies = cast(list[UpdateReply], self._ask(commands, grace=self._admin.timeout / 2))
        except BaseException:
            self._store = None  # dropping the store wakes the learner ranks that wait for this server
            raise
        self._admin.end_weight_update()
        self._server.outcome.received = sum(reply["bytes"] for reply in replies)

    def _ask(self, commands: list[ReceiverCommand], grace: float = 0.0) -> list[ReceiverReply]:
        """Send each rank its command, and return their replies. Raises on an error or a refusal."""
        action = commands[0]["action"]
        # SGLang passes a loader nothing but named tensors, so a command travels as the name of an empty one.
        pickles = [pickle.dumps([(json.dumps(command), _NoTensor())]) for command in commands]
        self._admin.update_weights_from_tensor(pickles, LOADER, grace)
        keys = [reply_key(rank) for rank in self._receivers]
        try:
            self._store.wait(keys, _REPLY_WAIT)
        except RuntimeError:
            where = f"{self.address[0]}:{self.address[1]}"
            raise ServerFailure(f"{action}: not every rank replied; can it reach {where}?") from None
        replies = [decode(data) for data in self._store.multi_get(keys)]
        for key in keys:
            self._store.delete_key(key)
        _raise_errors(action, replies)
        return replies


class _NoTensor:
    """Unpickles as an empty tensor. A real one, pickled with Megatron imported, would kill SGLang."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return torch.nn.Parameter, ()


def _raise_errors(action: str, replies: list[ReceiverReply]) -> None:
    own_errors: list[str] = []
    link_errors: list[str] = []
    for rank, reply in enumerate(replies):
        if "error" in reply:
            errors = link_errors if reply.get("link_failed") else own_errors
            errors.append(f"rank {rank}: {reply['error']}")
    # One rank's fault breaks the link for the others, so their errors would only hide the cause.
    if own_errors and action == "trace":  # a loader that cannot be traced is no different after a restart
        raise MegarlError(f"{action}: {abbreviate(own_errors)}")
    if own_errors:
        raise ServerFailure(f"{action}: {abbreviate(own_errors)}")
    if link_errors:
        raise LinkError(f"{action}: {abbreviate(link_errors)}")
    for reply in replies:
        if "refusal" in reply:
            raise MegarlError(reply["refusal"])


def _check_link(sender: Sender, replies: list[TraceReply]) -> None:
    """Refuse a server with which the link would not connect. NCCL would hang without a word."""
    cumem = os.environ.get("NCCL_CUMEM_ENABLE", "1")
    for reply in replies:
        if reply["device"] != sender.device.type:
            raise MegarlError(
                f"it runs on {reply['device']}, the learner on {sender.device.type}; use `disk`"
            )
        if sender.link == "nccl" and reply["backend"] != nccl.identity():
            raise MegarlError(
                f"it has {reply['backend']}, and the learner {nccl.identity()}; "
                f"install the same torch and NCCL for both. {nccl.WAY_OUT}"
            )
        if sender.link == "nccl" and reply["cumem"] != cumem:
            raise MegarlError(
                f"set NCCL_CUMEM_ENABLE={cumem} for it, as the learner has; NCCL hangs otherwise. "
                f"{nccl.WAY_OUT}"
            )


def _check_nothing_skipped(sender: Sender, replies: list[TraceReply]) -> None:
    """Refuse a server whose ranks do not, between them, read every element of the learner's tensors."""
    needs = (need for reply in replies for need in reply["needs"])
    distinct = {Box(name, tuple(start), tuple(shape)) for name, start, shape in needs}
    read: Counter[str] = Counter()
    for box in distinct:
        read[box.name] += box.numel
    tensors = sender.inventory.tensors.values()
    if skipped := [name for name, _, shape in tensors if read[name] < Box.whole(name, shape).numel]:
        raise MegarlError(f"its model skips all or part of {abbreviate(skipped)}; is it the learner's model?")
