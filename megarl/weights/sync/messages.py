"""The schedule of the `sharded` transport: which learner rank sends what to which server rank, and when."""

import json
import zlib
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from megarl.models.boxes import Box
from megarl.weights.formats.safetensors import ITEMSIZE, TensorSpec
from megarl.weights.plan import Piece, Planner, buckets


class SyncMessage(NamedTuple):
    """One bucket of boxes, from one learner rank to one server rank.

    Both sides go through their messages in sorted order, so no two ranks can wait for each other. The order
    of the fields is both that sort key and part of the sync protocol.
    """

    round: int  # counts the messages from this sender to this receiver; below 0 if its tensors never change
    shift: int  # receiver - sender, modulo the receivers, so that senders start at different receivers
    sender: int
    receiver: int
    dtype: str
    boxes: list[Box]
    sources: list[int]  # for each box, the index of the sender's shard that contains it
    targets: list[int]  # for each box, the index of the receiver's need that contains it

    @property
    def nbytes(self) -> int:
        return sum(box.numel for box in self.boxes) * ITEMSIZE[self.dtype]


def plan_messages(
    planner: Planner,
    tensors: Mapping[str, TensorSpec],
    sender: int,
    needs: Sequence[Mapping[int, Box]],
    limit: int,
    changing: Container[str] | None = None,
) -> list[SyncMessage]:
    """Plan one sender's messages to one server, each of at most `limit` bytes.

    `needs` has each receiver's boxes by index. It may leave out tensors of which this sender holds no part.
    If only the tensors in `changing` are trained, the others get messages of their own.
    """
    messages = []
    for receiver, boxes in enumerate(needs):
        mine: dict[tuple[bool, str], list[tuple[Piece, int]]] = defaultdict(list)
        for target, box in boxes.items():
            dtype, changes = tensors[box.name].dtype, changing is None or box.name in changing
            pieces = planner.pieces(box, limit // ITEMSIZE[dtype])
            mine[changes, dtype] += ((piece, target) for piece in pieces if piece.holder == sender)
        groups = [
            (changes, dtype, group)
            for (changes, dtype), items in sorted(mine.items(), key=lambda each: each[0][0])
            for group in buckets(items, lambda item: item[0].box.numel, limit // ITEMSIZE[dtype])
        ]
        shift, fixed = (receiver - sender) % len(needs), sum(not changes for changes, *_ in groups)
        for number, (_, dtype, group) in enumerate(groups, start=-fixed):
            parts = [piece.box for piece, _ in group]
            sources = [piece.source for piece, _ in group]
            targets = [target for _, target in group]
            messages.append(SyncMessage(number, shift, sender, receiver, dtype, parts, sources, targets))
    return sorted(messages)


def due(messages: list[SyncMessage], partial: bool) -> list[SyncMessage]:
    """The messages of one update. A `partial` one leaves out what the server has had, and never changes."""
    return [message for message in messages if message.round >= 0 or not partial]


def encode(value: object) -> bytes:
    """Serialise a value as JSON for the store. It is compressed, as the store takes only a few MB a key."""
    return zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 1)


def decode(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


def decode_needs(data: bytes, names: Container[str]) -> dict[int, Box]:
    """Decode a receiver's boxes, and return by index those that belong to the tensors in `names`."""
    return {number: _box(*fields) for number, fields in enumerate(decode(data)) if fields[0] in names}


def decode_messages(parts: Iterable[Sequence[Any]]) -> list[SyncMessage]:
    """Rebuild messages from their JSON lists, in the order in which they travel."""
    messages = (SyncMessage(*fields) for fields in parts)
    return sorted(message._replace(boxes=[_box(*box) for box in message.boxes]) for message in messages)


def _box(name: str, start: Sequence[int], shape: Sequence[int]) -> Box:
    return Box(name, tuple(start), tuple(shape))
