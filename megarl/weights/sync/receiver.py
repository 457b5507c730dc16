"""The server's side of the `sharded` transport, which runs in each of SGLang's ranks.

SGLang calls `loader` as a custom weight loader, with the live model. That is the hook through which a stock
server runs this code. sharded.py shows the exchange, and protocol.py has the commands and replies.
"""

import functools
import json
import logging
import os
import time
from collections import defaultdict
from typing import Any

import torch

from megarl.cluster import nccl
from megarl.config.sync import LinkKind
from megarl.errors import abbreviate
from megarl.models.boxes import Box, Shard
from megarl.weights.flat import dtype_name
from megarl.weights.formats.safetensors import FP8, TensorSpec
from megarl.weights.plan import buckets
from megarl.weights.sync.link import Link, LinkError, join_store, own_address_for
from megarl.weights.sync.messages import SyncMessage, decode, decode_messages, due, encode
from megarl.weights.sync.probes import Probe, failed_probes
from megarl.weights.sync.protocol import (
    NEWEST_PROTOCOL,
    PROBES_KEY,
    PROTOCOLS,
    TENSORS_KEY,
    ErrorReply,
    ReceiverCommand,
    ReceiverReply,
    RefusalReply,
    TraceCommand,
    TraceReply,
    UpdateCommand,
    UpdateReply,
    arrived_key,
    reply_key,
    schedule_key,
)
from megarl.weights.sync.tracing import CACHE_SCALES, LoaderTrace, Need, trace
from megarl.weights.sync.wire import one_thread, receive_all

_HEAD = "lm_head.weight"  # to SGLang's loaders, in every family
_log = logging.getLogger(__name__)
_receiver: "_Receiver | None" = None


@torch.no_grad()
def loader(model: torch.nn.Module, named_tensors: list[tuple[str, torch.Tensor]]) -> None:
    """Carry out one command of the learner, which comes as JSON in the first tensor's name.

    The reply goes to the learner's store, since SGLang discards what a loader returns.
    """
    global _receiver
    try:
        command: ReceiverCommand = json.loads(named_tensors[0][0])
        if command["action"] == "trace":
            if _receiver:
                _receiver.disconnect()
            _receiver = _Receiver(command)
        assert _receiver is not None
        _receiver.answer(model, command)
    except Exception:  # raising would kill the server; the learner notices that there is no reply
        _log.exception("megarl could not answer the learner")


class _Receiver:
    """One server rank's state for one learner, from first contact on: its trace, schedule and link."""

    def __init__(self, command: TraceCommand) -> None:
        self._setup, self._rank = command, command["rank"]
        self._kind: LinkKind = command.get("link", "gloo")
        self._address = command["host"], command["port"]
        self._store = join_store(self._address, command["timeout"])
        self._tensors: dict[str, TensorSpec] = {}
        self._quantised = False
        self._trace = LoaderTrace([], [], [])
        # Whole tensors that the model's loader transforms, so that they cannot be received into a parameter.
        self._kept: dict[str, torch.Tensor] = {}
        self._link: Link | None = None
        self._messages: list[SyncMessage] = []
        self._version: int | None = None  # what this link last delivered, for a delta to build on

    def answer(self, model: torch.nn.Module, command: ReceiverCommand) -> None:
        """Carry out a command and store the reply. A failure becomes a reply too, and closes the link."""
        reply: ReceiverReply
        try:
            reply = self._describe(model) if command["action"] == "trace" else self._update(model, command)
        except Exception as error:
            _log.exception("megarl's weight update failed")
            reply = ErrorReply(
                error=f"{type(error).__name__}: {error}", link_failed=isinstance(error, LinkError)
            )
        if "error" in reply:
            if self._link:
                self._link.cancel(reply["error"])
            self.disconnect()  # this also wakes the learner ranks that are sending
        self._store.set(reply_key(self._rank), encode(reply))  # type: ignore[arg-type]

    def disconnect(self) -> None:
        if self._link:
            self._link.close()
        self._version = None

    def _describe(self, model: torch.nn.Module) -> TraceReply | RefusalReply:
        """Trace the model's loader, and report the boxes that it reads or why it cannot be synced."""
        device = next(model.parameters()).device.type
        if self._setup["protocol"] not in (PROTOCOLS[self._setup.get("device", device)], NEWEST_PROTOCOL):
            return RefusalReply(refusal="it runs another release of megarl than the learner")
        self._tensors = {fields[0]: TensorSpec(*fields) for fields in decode(self._store.get(TENSORS_KEY))}
        self._quantised = any(tensor.dtype == FP8 for tensor in self._tensors.values())
        if refusal := _quantisation_problem(dict(model.named_parameters()), self._quantised):
            return RefusalReply(refusal=refusal)
        self._trace = trace(model, self._tensors.values())
        embedding, tied = next(iter(self._tensors.values())), _HEAD not in self._tensors
        if tied and self._trace.uncovered:  # some of SGLang's models keep an LM head even if it is tied
            self._tensors[_HEAD] = embedding._replace(name=_HEAD)
            self._trace = trace(model, self._tensors.values())
        if uncovered := self._trace.uncovered:
            return RefusalReply(refusal=f"none of the learner's tensors fills all of {abbreviate(uncovered)}")
        for name, held in self._trace.rounded.items():
            # SGLang fixes the type of a few parameters, such as attention sinks, whatever its --dtype. Those
            # may round, but not the model as a whole, nor a tensor that the learner keeps wider on purpose.
            sent = self._tensors[name].dtype
            if embedding.name in self._trace.rounded or sent != embedding.dtype or held.itemsize == 1:
                types = f"in {dtype_name(held)}, and the learner in {sent}"
                return RefusalReply(refusal=f"it holds {name} {types}; its --dtype must be model.dtype")
        boxes = [need.box for need in self._trace.needs]
        return TraceReply(
            needs=[box._replace(name=embedding.name) if tied and box.name == _HEAD else box for box in boxes],
            device=device,
            backend=nccl.identity() if self._kind == "nccl" else None,
            cumem=os.environ.get("NCCL_CUMEM_ENABLE", "1"),
        )

    def _update(self, model: Any, command: UpdateCommand) -> ReceiverReply:
        """Receive every message of the schedule into the model's parameters."""
        if command["base"] not in (None, self._version):
            return ErrorReply(error=f"the changes are against version {command['base']}, not {self._version}")
        deadline = time.monotonic() + self._setup["timeout"]
        self._store.set(arrived_key(command["number"]), "")
        # Look the parameters up each time, since SGLang may replace them between updates.
        parameters = dict(model.named_parameters())
        link = self._link or self._connect(next(model.parameters()).device, deadline)

        def views(message: SyncMessage) -> list[torch.Tensor]:
            needs = (self._trace.needs[target] for target in message.targets)
            shards = (self._shard(need, parameters, link.device) for need in needs)
            return [shard.part(box) for shard, box in zip(shards, message.boxes, strict=True)]

        if command["base"] is None and not command.get("partial"):  # a colocated server wakes with garbage
            for name, shape, stride, offset, value in self._trace.padding:
                data = parameters[name].data
                data.as_strided(shape, stride, data.storage_offset() + offset).fill_(value)
        with one_thread(), link.phase(deadline):
            receipt = receive_all(link, due(self._messages, command.get("partial", False)), views)
        if receipt.damaged:
            names = dict.fromkeys(box.name for message in receipt.damaged for box in message.boxes)
            cause = "" if command["base"] is None else "; had its weights changed since the last update?"
            return ErrorReply(error=f"wrong checksum for the buckets with {abbreviate(list(names))}{cause}")
        self._reload_derived(model, parameters, link.device)
        if self._quantised:
            _reset_cache_scales(model)
            if wrong := self._failed_probes(parameters, link.device):
                return RefusalReply(refusal=f"dequantised, its {abbreviate(wrong)} is not the learner's")
        self._version = command["version"]
        return UpdateReply(bytes=receipt.nbytes)

    def _failed_probes(self, parameters: dict[str, torch.Tensor], device: torch.device) -> list[str]:
        stored = decode(self._store.get(PROBES_KEY))
        probes = [Probe(Box(name, tuple(at), tuple(shape)), values) for (name, at, shape), values in stored]

        def held(name: str) -> list[Shard]:
            return [self._shard(need, parameters, device) for need in self._needs[name]]

        return list(dict.fromkeys(failed_probes(probes, held)))

    @functools.cached_property
    def _needs(self) -> dict[str, list[Need]]:
        """This rank's needs, by their tensor's name."""
        needs = defaultdict(list)
        for need in self._trace.needs:
            needs[need.box.name].append(need)
        return needs

    def _connect(self, device: torch.device, deadline: float) -> Link:
        """Read this rank's schedule and join the link, in which the learner's ranks come first."""
        setup = self._setup
        rank, size = setup["senders"] + self._rank, setup["senders"] + setup["receivers"]
        self._messages = decode_messages(decode(self._store.get(schedule_key(self._rank))))
        host = own_address_for(self._address)
        self._link = Link(
            self._store, rank, size, kind=self._kind, host=host, device=device, timeout=setup["timeout"]
        )
        with self._link.phase(deadline):
            self._link.connect()
        return self._link

    def _shard(self, need: Need, parameters: dict[str, torch.Tensor], device: torch.device) -> Shard:
        """The memory in which a needed box is received: a view of a parameter, or else a kept tensor."""
        if need.parameter is None:
            if need.box.name not in self._kept:
                self._kept[need.box.name] = self._blank(need.box.name, device)
            return Shard(need.box, self._kept[need.box.name])
        data = parameters[need.parameter].data
        offset = data.storage_offset() + need.offset
        return Shard(need.box, data.as_strided(need.box.shape, need.stride, offset))

    def _reload_derived(self, model: Any, parameters: dict[str, torch.Tensor], device: torch.device) -> None:
        """Pass through `load_weights` the tensors from which the model derives others.

        Latent attention, for one, splits `kv_b_proj` into two matrices of its own. SGLang does not refresh
        such copies after a custom loader. Each tensor is rebuilt from this rank's boxes, with NaN in the
        parts that the rank never reads.
        """

        def rebuilt(name: str) -> torch.Tensor:
            whole = Shard(Box.whole(name, self._tensors[name].shape), self._blank(name, device))
            for need in self._needs[name]:
                whole.part(need.box).copy_(self._shard(need, parameters, device).view)
            return whole.view

        limit = self._setup["bucket_bytes"]
        for names in buckets(self._trace.derived, lambda name: self._tensors[name].nbytes, limit):
            model.load_weights([(name, rebuilt(name)) for name in names])

    def _blank(self, name: str, device: torch.device) -> torch.Tensor:
        _, dtype, shape = self._tensors[name]
        return torch.full(shape, torch.nan, dtype=getattr(torch, dtype), device=device)


def _quantisation_problem(parameters: dict[str, torch.Tensor], sends_fp8: bool) -> str | None:
    if not sends_fp8 and (narrow := [name for name, value in parameters.items() if value.itemsize == 1]):
        return f"it is quantised ({abbreviate(narrow)}), so it cannot hold the learner's weights"
    scales = {name: value for name, value in parameters.items() if name.endswith("_scale_inv")}
    if packed := [name for name, value in scales.items() if value.dtype != torch.float32]:
        remedy = "set its fp8_gemm_backend and moe_runner_backend to triton"
        return f"its scales are not float32 ({abbreviate(packed)}); {remedy}"
    return None


def _reset_cache_scales(model: Any) -> None:
    """Dummy weights draw them at random, and a colocated server wakes with garbage in them."""
    for name, scale in model.named_parameters():
        if name.endswith(CACHE_SCALES):
            scale.fill_(1)
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), f"{attribute}_float", 1.0)
