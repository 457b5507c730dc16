"""Sending and receiving a schedule's messages over a link, dense or as deltas, each with a checksum.

    header    3 x int64: two of checksum, and the count of changed elements (-1: dense)
    dense     the bucket's values
    delta     the int32 positions of the values that changed, padding to 8 bytes, and their new values

The checksum is always that of the whole new bucket, so a delta also proves that the receiver held the
right old values.
"""

import contextlib
import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from megarl.models.boxes import Shard
from megarl.weights.flat import pack, unpack
from megarl.weights.sync.link import Link, LinkError, Pending
from megarl.weights.sync.messages import SyncMessage

_DENSE = -1  # in place of the number of changed elements
# Values are compared as integers of the same size, so that NaN equals itself and -0 differs from 0.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ROW = 1024  # the 8-byte words in a row of the checksum's matrix


class Delivery(NamedTuple):
    """What one learner rank sends to one server."""

    link: Link
    messages: list[SyncMessage]
    base: Sequence[Shard] | None  # weights that the server holds already; only the changes are then sent


class Receipt(NamedTuple):
    """What one server rank received in one update."""

    nbytes: int
    damaged: list[SyncMessage]  # the messages that failed their checksum


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch to one CPU thread. Its idle threads spin, and would take cores from both ends of a link."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def send_all(deliveries: Sequence[Delivery], senders: int, shards: Sequence[Shard]) -> None:
    """Send this rank's messages to all servers. In a link, server rank r has the rank `senders + r`.

    A link that fails keeps the reason in its `failure`, and the others go on.
    """
    ordered = _interleaved(deliveries)
    # Two buffers take turns, and a delta needs a third for the old values.
    count = 3 if any(delivery.base for delivery in deliveries) else 2
    free, in_use, *scratch = _buffers([message for message, _ in ordered], count, shards[0].view.device)
    in_flight: list[tuple[Link, Pending]] = []
    for message, (link, _, base) in ordered:
        if link.failure:
            link.close()  # a link that was cancelled is still open
            continue
        # One buffer is filled while the other is on its way.
        bucket = _packed(_sources(message, shards), message, free)
        digest, changed = checksum(free, message.nbytes), _DENSE
        if base:
            changed = _encode_changes(bucket, _packed(_sources(message, base), message, scratch[0]), free)
        header = torch.cat([digest, digest.new_tensor([changed])])
        parts = [part for part in (header, free[: _payload_bytes(message, changed)]) if len(part)]
        previous, in_flight = in_flight, _post(link, parts, senders + message.receiver)
        _finish(previous)
        free, in_use = in_use, free
    _finish(in_flight)


def _interleaved(deliveries: Sequence[Delivery]) -> list[tuple[SyncMessage, Delivery]]:
    """Merge all servers' messages, in the order of (round, shift, server, sender, receiver).

    Every rank follows that one order, so the earliest unfinished message can always go, even on a GPU that
    runs its links' work strictly in turn. Servers alternate within a round, so all of them receive at once.
    """
    queues = ([(message, delivery) for message in delivery.messages] for delivery in deliveries)
    return list(heapq.merge(*queues, key=lambda item: (item[0].round, item[0].shift)))


def _post(link: Link, parts: list[torch.Tensor], peer: int) -> list[tuple[Link, Pending]]:
    """Start sending a message's parts. If the link fails, it keeps the reason, and nothing is pending."""
    try:
        return [(link, link.send(part, peer)) for part in parts]
    except LinkError:
        return []


def _finish(in_flight: list[tuple[Link, Pending]]) -> None:
    """Wait for sends and empty the list, since a failed link's sockets stay open while its work exists."""
    while in_flight:
        link, operation = in_flight.pop(0)
        with contextlib.suppress(LinkError):
            link.wait([operation])


def receive_all(
    link: Link, messages: list[SyncMessage], views: Callable[[SyncMessage], list[torch.Tensor]]
) -> Receipt:
    """Receive a server rank's messages into the tensors that `views` gives for each.

    One message is checked and unpacked while the next arrives. A damaged one is not applied, but the rest
    are still received, so that no sender is left waiting.
    """
    buffers = _buffers(messages, 3, link.device)
    nbytes, damaged = 0, []

    def apply(message: SyncMessage, header: torch.Tensor, payload: torch.Tensor) -> None:
        targets, count = views(message), int(header[-1])
        if count != _DENSE:
            _apply_changes(_packed(targets, message, buffers[2]), payload, count)
            payload = buffers[2]
        if torch.equal(checksum(payload, message.nbytes), header[:-1]):
            unpack(_values(payload, message), targets)
        else:
            damaged.append(message)

    previous = None
    for number, message in enumerate(messages):
        header, buffer = torch.empty(3, dtype=torch.int64, device=link.device), buffers[number % 2]
        link.wait([link.receive(header, message.sender)])
        payload = buffer[: _payload_bytes(message, int(header[-1]))]
        in_flight = [link.receive(payload, message.sender)] if len(payload) else []
        if previous:
            apply(*previous)
        link.wait(in_flight)
        previous = message, header, buffer
        nbytes += header.nbytes + payload.nbytes
    if previous:
        apply(*previous)
    return Receipt(nbytes, damaged)


def checksum(buffer: torch.Tensor, nbytes: int) -> torch.Tensor:
    """Checksum the first `nbytes` of a buffer into two int64, and zero the padding after them.

    The bytes are read as a matrix of 8-byte words. Its column sums and its row sums are each added up with
    the weights 1, 3, 5, ..., so the result changes with any one word, and when words or rows change places.
    Sums run at memory speed on any device, where a hash would have to go through the host.
    """
    padded = buffer[: _rounded(nbytes, 8 * _ROW)]
    padded[nbytes:] = 0
    words = padded.view(torch.int64).view(-1, _ROW)
    sums = words.sum(0), words.sum(1)
    return torch.stack([(x * torch.arange(1, 2 * len(x), 2, device=x.device)).sum() for x in sums])


def _encode_changes(new: torch.Tensor, old: torch.Tensor, buffer: torch.Tensor) -> int:
    """Overwrite `buffer`, which holds `new`, with the delta, and return its count of elements.

    If the delta would be no smaller, leave the buffer as it is and return `_DENSE`.
    """
    bits = new.view(_BITS[new.itemsize])
    differs = bits != old.view(bits.dtype)
    count = int(differs.count_nonzero())
    if _change_bytes(count, new.itemsize) >= new.nbytes:
        return _DENSE
    changed = differs.nonzero()[:, 0]
    new_values = bits[changed]
    positions, values = _changes(buffer, count, bits.dtype)
    positions.copy_(changed)
    values.copy_(new_values)
    return count


def _apply_changes(bucket: torch.Tensor, payload: torch.Tensor, count: int) -> None:
    bits = bucket.view(_BITS[bucket.itemsize])
    positions, values = _changes(payload, count, bits.dtype)
    bits[positions.clamp(0, len(bits) - 1)] = values  # a damaged position must fail the checksum, not crash


def _changes(buffer: torch.Tensor, count: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the positions and the values in a delta's payload."""
    values = buffer[_rounded(4 * count, 8) : _change_bytes(count, dtype.itemsize)]
    return buffer[: 4 * count].view(torch.int32), values.view(dtype)


def _change_bytes(count: int, itemsize: int) -> int:
    return _rounded(4 * count, 8) + count * itemsize


def _payload_bytes(message: SyncMessage, count: int) -> int:
    return message.nbytes if count == _DENSE else _change_bytes(count, getattr(torch, message.dtype).itemsize)


def _sources(message: SyncMessage, shards: Sequence[Shard]) -> list[torch.Tensor]:
    return [shards[source].part(box) for box, source in zip(message.boxes, message.sources, strict=True)]


def _packed(views: list[torch.Tensor], message: SyncMessage, buffer: torch.Tensor) -> torch.Tensor:
    values = _values(buffer, message)
    pack(views, values)
    return values


def _values(buffer: torch.Tensor, message: SyncMessage) -> torch.Tensor:
    return buffer[: message.nbytes].view(getattr(torch, message.dtype))


def _buffers(messages: list[SyncMessage], count: int, device: torch.device) -> list[torch.Tensor]:
    size = _rounded(max((message.nbytes for message in messages), default=0), 8 * _ROW)
    return [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(count)]


def _rounded(size: int, multiple: int) -> int:
    return size + -size % multiple
