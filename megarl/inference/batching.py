"""Sending short requests to a server together, as one batch of SGLang's `/generate`.

For a few tokens, HTTP costs the server and the worker more than generation does. But a batch is answered
only when its last request ends, and keeps all their room until then. So long requests go alone, and
short ones only with those of about their length.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from megarl.inference.kv_budget import KVCache

type JsonObject = dict[str, Any]
type _Kind = tuple[KVCache, int, tuple[tuple[str, Any], ...]]

LONGEST_BATCHED = 64  # new tokens
_BATCH_TOKENS = 8192  # of all its requests at their longest, which bounds the reply's size
_GATHER_SECONDS = 0.002
_LISTED = ("input_ids", "sampling_params")  # a batch has one for each request, and shares all other fields


class BatchRefused(Exception):
    """The server refused a batch. Only sending its requests alone can show which was the cause."""


@dataclass(eq=False)
class _Gathered:
    sending: asyncio.Task[Any] = field(init=False)
    bodies: list[JsonObject] = field(default_factory=list)
    tokens: int = 0
    waiters: int = 0


class RequestBatcher:
    """Gathers requests that are made at about the same time. `send` posts a body, and parses the reply."""

    def __init__(
        self, send: Callable[[KVCache, JsonObject], Awaitable[Any]], refusal: type[Exception]
    ) -> None:
        self._send, self._refusal = send, refusal
        self._open: dict[_Kind, _Gathered] = {}
        self._unsent: set[_Gathered] = set()

    async def request(self, cache: KVCache, body: JsonObject) -> Any:
        """The reply to this body. If its batch fails, so does each of that batch's requests."""
        new_tokens = body["sampling_params"]["max_new_tokens"]
        tokens = len(body["input_ids"]) + new_tokens
        if new_tokens > LONGEST_BATCHED or 2 * tokens > _BATCH_TOKENS:
            return await self._send(cache, body)
        kind = cache, new_tokens.bit_length(), tuple(item for item in body.items() if item[0] not in _LISTED)
        batch = self._open.get(kind)
        if batch is None or batch.tokens + tokens > _BATCH_TOKENS:
            batch = self._open[kind] = _Gathered()
            batch.sending = asyncio.create_task(self._gather_and_send(kind, batch))
            self._unsent.add(batch)
        place = len(batch.bodies)
        batch.bodies.append(body)
        batch.tokens += tokens
        batch.waiters += 1
        try:
            return (await asyncio.shield(batch.sending))[place]
        finally:
            batch.waiters -= 1
            if not batch.waiters:  # closing the connection aborts its requests
                batch.sending.cancel()
                self._close(kind, batch)

    async def flush(self) -> None:
        """Wait until every request made so far has gone to `send`."""
        while self._unsent:
            await asyncio.sleep(_GATHER_SECONDS)

    async def _gather_and_send(self, kind: _Kind, batch: _Gathered) -> list[Any]:
        await asyncio.sleep(_GATHER_SECONDS)
        self._close(kind, batch)
        cache, (first, *others) = kind[0], batch.bodies
        if not others:
            return [await self._send(cache, first)]
        lists = {name: [body[name] for body in batch.bodies] for name in _LISTED}
        try:
            return list(await self._send(cache, first | lists))
        except self._refusal:
            raise BatchRefused from None

    def _close(self, kind: _Kind, batch: _Gathered) -> None:
        self._unsent.discard(batch)
        if self._open.get(kind) is batch:
            del self._open[kind]
