"""Checking that a server is fit for the learner's weights, and that it holds them after a sync."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from megarl.config.server_flags import server_flag_problems
from megarl.errors import MegarlError, abbreviate
from megarl.inference.admin import Checksums, ServerFailure
from megarl.models.boxes import Box, Shard
from megarl.records import Endpoint
from megarl.weights.flat import raw_bytes
from megarl.weights.plan import Piece, Planner
from megarl.weights.sync.flags import LOADER
from megarl.weights.sync.outcome import SyncTarget
from megarl.weights.sync.transport import Sender

_IN_EVERY_LAYER = re.compile(r"\.layers\.\d+\.(input_layernorm|norm)\.weight$")


def check_server_flags(flags: Mapping[str, Any], transport: str, *, replay: bool) -> None:
    """Refuse a server whose flags rule out updates or spoil rollouts. `replay`: routing replay is on."""
    if quantization := flags.get("quantization"):
        raise MegarlError(f"it is quantised ({quantization}), so it cannot hold the learner's weights")
    for flag in ("dp_size", "pp_size"):
        if flags[flag] != 1:
            raise MegarlError(f"its {flag} is {flags[flag]}; use more servers, each with {flag} 1")
    if problems := server_flag_problems(flags, transport, replay=replay):
        raise MegarlError("its flag " + "; its flag ".join(problems))
    if transport == "sharded" and LOADER not in (flags["custom_weight_loader"] or ()):
        raise MegarlError(
            f"sync.transport: sharded needs megarl installed on it, and the flag "
            f"--custom-weight-loader {LOADER}; `broadcast` and `disk` need neither"
        )


class ChecksumVerifier:
    """Verifies servers that run none of megarl's code, through the checksums that SGLang reports.

    SGLang hashes its own parameters, most of which are fused or sharded, so the learner cannot predict
    their hashes. It can for the norms and routers, which each server rank holds whole under the learner's
    names, but for their root. Every sync compares those.

    First contact also proves that the weights cover every parameter. The server is filled twice, each time
    over fresh noise, so a parameter with an element left unwritten has two different hashes.
    """

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._mine = _pieces_to_hash(sender)
        # The rest is kept on rank 0.
        self._expected: dict[str, set[str]] = {}  # by tensor, the hashes that count as right
        self._trial: dict[Endpoint, Checksums] = {}  # a new server's hashes after its first fill
        self._compared: dict[Endpoint, list[str]] = {}  # the tensors to compare, for each known server

    def expect(self, shards: Sequence[Shard]) -> None:
        """Hash the norms and routers of the weights that are about to be sent. Collective."""
        hashes = {}
        for piece in self._mine:
            values = shards[piece.source].view.detach().cpu()
            forms = values, values.float()  # a server may widen a router to float32
            name = self._sender.architecture.names.in_sglang(piece.box.name)
            hashes[name] = {hashlib.sha256(raw_bytes(form)).hexdigest() for form in forms}
        by_rank = self._sender.ranks.gather(hashes)
        self._expected = {name: right for theirs in by_rank for name, right in theirs.items()}

    def trial_fill(self, servers: list[SyncTarget], send: Callable[[], None]) -> None:
        """Fill new servers over noise, note their hashes, and leave noise for the real sync. Collective."""

        def note_hashes(server: SyncTarget) -> None:
            self._trial[server.endpoint] = server.admin.weight_checksums()
            server.admin.randomize_weights()

        self._sender.on_rank0(servers, lambda server: server.admin.randomize_weights())
        send()
        self._sender.on_rank0(servers, note_hashes)

    def verify(self, server: SyncTarget) -> None:
        """Raise unless each of the server's ranks has the expected hashes."""
        endpoint = server.endpoint
        if endpoint in self._trial:
            hashes = server.admin.weight_checksums()
            _check_coverage(self._trial.pop(endpoint), hashes)
            self._compared[endpoint] = self._comparable(hashes)
        for rank, found in enumerate(server.admin.weight_checksums(self._compared[endpoint])):
            if wrong := [name for name, digest in found.items() if digest not in self._expected[name]]:
                raise ServerFailure(f"verification: rank {rank} has a wrong checksum for {abbreviate(wrong)}")

    def forget(self, endpoint: Endpoint) -> None:
        self._trial.pop(endpoint, None)
        self._compared.pop(endpoint, None)

    def _comparable(self, hashes: Checksums) -> list[str]:
        """The tensors that every rank holds just as the learner does. Each layer must have one."""
        expected = self._expected
        names = [name for name in expected if all(rank.get(name) in expected[name] for rank in hashes)]
        if absent := [name for name in expected if _IN_EVERY_LAYER.search(name) and name not in names]:
            raise MegarlError(
                f"its model skips or rounds {abbreviate(absent)}; is it the learner's, in model.dtype?"
            )
        return names


def _pieces_to_hash(sender: Sender) -> list[Piece]:
    """This rank's share of the vectors and routers that a learner rank holds whole."""
    architecture, planner = sender.architecture, Planner(sender.inventory.holdings)
    router_shape = (architecture.num_experts, architecture.hidden_size)
    mine = []
    for name, shape in architecture.hf_shapes.items():
        if len(shape) == 1 or shape == router_shape:
            whole = Box.whole(name, shape)
            pieces = list(planner.pieces(whole, whole.numel))
            if len(pieces) == 1 and pieces[0].holder == sender.ranks.rank:
                mine.append(pieces[0])
    return mine


def _check_coverage(first: Checksums, second: Checksums) -> None:
    """Refuse a server with a parameter that differs between two fills, as some of it is still noise."""
    pairs = zip(first, second, strict=True)
    if uncovered := sorted({name for one, other in pairs for name in one if one[name] != other[name]}):
        raise MegarlError(f"none of the learner's tensors fills all of {abbreviate(uncovered)}")
