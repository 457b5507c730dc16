"""The client that generates on SGLang servers, and carries partial rollouts across weight syncs.

A weight sync does not wait for long responses to end. With `sync.pause: abort`, SGLang answers each request
with the tokens that it has sampled so far. Those stay in the `Generation`. After the sync, `complete` sends
prompt + tokens as a new request, and the new weights go on from there:

    request 1   [prompt]          -> a b c   (aborted)      policy version 4
                    pause, sync the weights, resume
    request 2   [prompt a b c]    -> d e <eos>              policy version 5

    tokens      a b c d e <eos>
    versions    4 4 4 5 5 5

Each token keeps the logprob, routes and policy version that it was sampled with. The price is that the new
weights prefill `[prompt a b c]` again. A request that fails is sent again in the same way, to another server
if there is one.

With `in_place`, request 1 just goes on, and `d e <eos>` attend to the keys and values of version 4. The
prefix cache is then never emptied, so each response names the version that it began with as part of its key.
"""

import asyncio
import contextlib
import functools
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import aiohttp

from megarl.config.rollout import RolloutConfig
from megarl.config.sync import PauseMode
from megarl.errors import MegarlError
from megarl.inference.balancer import Grant, LoadBalancer, Session, Ticket
from megarl.inference.batching import BatchRefused, JsonObject, RequestBatcher
from megarl.inference.generation import Generation, SamplingParams
from megarl.inference.kv_budget import KVCache
from megarl.inference.stopwatch import Stopwatch
from megarl.records import Endpoint

FIRST_BACKOFF_SECONDS = 0.5
_ABORT_AGAIN_SECONDS = 0.1
_PAUSE_TIMEOUT_SECONDS = 5
_READERS = 4  # replies being read. As many again may wait to be decoded, and with routes each is megabytes.


class Rejected(Exception):
    """The server will never accept this request."""


class _Failed(Exception):
    """The request may succeed later, or elsewhere."""


@dataclass
class RequestCounts:
    """A client's running totals."""

    generated_tokens: int = 0
    prefill_tokens: int = 0  # that a server read for a response's first stretch, and did not have cached
    reprefill_tokens: int = 0  # that a server read again, for a later stretch
    retractions: int = 0
    retries: int = 0


class _RequestGauge:
    """Counts the requests that are at some stage, by their cache."""

    def __init__(self) -> None:
        self.caches = Counter[KVCache]()  # one with none has no entry
        self.stopwatch = Stopwatch()  # runs while there is any
        self.none = asyncio.Event()
        self.none.set()

    @contextlib.contextmanager
    def counting(self, cache: KVCache) -> Iterator[None]:
        self._add(cache, +1)
        try:
            yield
        finally:
            self._add(cache, -1)

    def _add(self, cache: KVCache, change: int) -> None:
        self.caches += Counter({cache: change})
        self.stopwatch.run(bool(self.caches))
        if self.caches:
            self.none.clear()
        else:
            self.none.set()


class InferenceClient:
    """Sends generation requests through a `LoadBalancer`, and retries those that fail.

    Create it inside the event loop that will use it. It sends nothing until its balancer has been given
    servers and resumed.
    """

    def __init__(self, config: RolloutConfig, pause: PauseMode = "abort") -> None:
        self._config, self._in_place = config, pause == "in_place"
        self.balancer = LoadBalancer(config.workers, keeps_caches=self._in_place)
        self.counts = RequestCounts()
        self._running = _RequestGauge()  # from being sent until the server begins to answer
        self._unsettled = _RequestGauge()  # until the answer is in its `Generation`
        self._readers, self._decoder = asyncio.Semaphore(_READERS), ThreadPoolExecutor(1)
        self._batcher = RequestBatcher(self._request, Rejected)
        # Close idle connections before SGLang does, or a request could be sent on one that it is closing.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        timeout = aiohttp.ClientTimeout(total=config.request_timeout)
        self._http = aiohttp.ClientSession(connector=connector, timeout=timeout)

    def generating_seconds(self) -> float:
        """The time so far for which any request was in flight."""
        return self._unsettled.stopwatch.seconds()

    async def complete(self, generation: Generation, sampling: SamplingParams, session: Session) -> None:
        """Extend the generation in place until it is finished, through weight syncs and failed servers.

        Raises `Rejected` if a server refuses the request as invalid, and `MegarlError` if it still fails
        after `rollout.retries` retries in a row.
        """
        with self.balancer.ticket(session, generation.prompt, sampling.max_new_tokens) as ticket:
            while not generation.finished(sampling):
                stretch = functools.partial(self._stretch, generation, sampling, session)
                await self._until_sent(ticket, len(generation.tokens), stretch)

    async def score(self, tokens: list[int], first: int, session: Session) -> list[float]:
        """The server's logprobs of `tokens[first:]`, at temperature 1. It raises as `complete` does."""
        body: JsonObject = {"input_ids": tokens, "sampling_params": {"max_new_tokens": 0}}
        body |= {"return_logprob": True, "logprob_start_len": first - 1}

        async def ask(grant: Grant) -> list[float]:
            reply = await self._exchange(grant, body, _checked)
            logprobs = [logprob for logprob, *_ in reply["meta_info"].get("input_token_logprobs", ())][1:]
            if len(logprobs) != len(tokens) - first or None in logprobs:
                raise _Failed("it did not return a logprob for each token")
            return logprobs

        with self.balancer.ticket(session, tokens, 1) as ticket:
            return await self._until_sent(ticket, 0, ask)

    async def pause(self) -> None:
        """Make the servers ready for new weights, and send no more until the balancer is resumed."""
        if self._in_place:
            self.balancer.pause()
            await self._batcher.flush()
            await asyncio.gather(*map(self._await_prefills, self._running.caches))
        else:
            await self._abort()

    async def drain(self) -> None:
        """Abort all requests, and wait until every token sampled so far is in its `Generation`."""
        await self._abort()
        await self._unsettled.none.wait()

    async def finish(self) -> None:
        """Wait for the requests under way, and send no more until the balancer is resumed."""
        self.balancer.pause()
        await self._unsettled.none.wait()

    async def close(self) -> None:
        await self._http.close()
        self._decoder.shutdown(wait=False)

    async def _abort(self) -> None:
        """Return once the servers are idle. Their replies may still be on the way, or being decoded.

        SGLang's own pause would abort requests too, but sleeps for a second if it finds any.
        """
        self.balancer.pause()
        await self._batcher.flush()
        while self._running.caches:  # Repeat, as an abort misses requests that have not reached the server.
            servers = {cache.server for cache in self._running.caches}
            await asyncio.gather(*(self._try(s, "abort_request", {"abort_all": True}) for s in servers))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._running.none.wait(), _ABORT_AGAIN_SECONDS)

    async def _await_prefills(self, cache: KVCache) -> None:
        """Wait until every request has its first token, by sending one more: they are served in order.

        No response then starts under new weights from an old prefix, and the step under way is a decode.
        """
        probe = {"input_ids": [0], "sampling_params": {"max_new_tokens": 1}}
        await self._try(cache.server, "generate", probe | _placement(cache))

    async def _until_sent[T](self, ticket: Ticket, sampled: int, send: Callable[[Grant], Awaitable[T]]) -> T:
        """Wait for room and make one request, again and elsewhere for as long as it fails."""
        failures, ticket.avoid = 0, None
        while True:
            grant = await self.balancer.admit(ticket, sampled)
            server = grant.cache.server
            try:
                with self._unsettled.counting(grant.cache):
                    return await send(grant)
            except BatchRefused:
                self.counts.retries += 1
                ticket.alone = True
            except TimeoutError:
                # The balancer took the server out of service. That does not count against this request.
                self.counts.retries += 1
            except _Failed as error:
                if failures == self._config.retries:
                    tries = f"a request failed {failures + 1} times in a row (rollout.retries)"
                    raise MegarlError(f"{tries}, last on {server.name}: {error}") from None
                self.counts.retries += 1
                self.balancer.release(ticket)
                await asyncio.sleep(FIRST_BACKOFF_SECONDS * 2 ** min(failures, 6))
                failures, ticket.avoid = failures + 1, server
                ticket.alone = True  # another request of its batch may have been the cause

    async def _stretch(
        self, generation: Generation, sampling: SamplingParams, session: Session, grant: Grant
    ) -> None:
        """Sample up to `grant.tokens` more tokens into the generation."""
        before = len(generation.tokens)
        body = generation.request(replace(sampling, max_new_tokens=before + grant.tokens))
        if self._in_place:
            body["extra_key"] = str(session.cache_version)
        meta = await self._exchange(grant, body, functools.partial(_extend, generation, sampling))
        if len(generation.tokens) > before:
            self._count(generation, before, meta)
            if self._in_place:
                generation.correct_versions(before, grant.version, late=grant.cache.server.capacity.overlaps)

    async def _exchange[T](self, grant: Grant, body: JsonObject, decode: Callable[[JsonObject], T]) -> T:
        """Send a request, and decode its reply in a thread, as a sync may need this event loop meanwhile."""
        send = self._request if grant.alone else self._batcher.request
        async with self.balancer.while_in_service(grant.cache.server):
            reply = await send(grant.cache, body)
        return await asyncio.get_running_loop().run_in_executor(self._decoder, decode, reply)

    async def _request(self, cache: KVCache, body: JsonObject) -> Any:
        """Post one request or a batch of them, and parse the reply."""
        async with contextlib.AsyncExitStack() as reading:
            with self._plain_errors():
                with self._running.counting(cache):
                    posting = self._post(cache.server, "generate", body | _placement(cache))
                    response = await reading.enter_async_context(posting)
                await reading.enter_async_context(self._readers)
                data = await _read(response)
            return await asyncio.get_running_loop().run_in_executor(self._decoder, _parse, data)

    def _count(self, generation: Generation, before: int, meta: dict[str, Any]) -> None:
        read = len(generation.prompt) + before - meta["cached_tokens"]
        if before:  # the last token sampled has never been an input, so it is not read *again*
            self.counts.reprefill_tokens += read - 1
        else:
            self.counts.prefill_tokens += read
        self.counts.generated_tokens += len(generation.tokens) - before
        self.counts.retractions += meta.get("num_retractions", 0)  # an aborted request's reply may lack it

    async def _try(self, server: Endpoint, route: str, body: JsonObject) -> None:
        """Make a call of a pause. If the server is gone, its requests and its sync fail by themselves."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(_PAUSE_TIMEOUT_SECONDS), self._post(server, route, body) as response:
                await response.read()

    def _post(
        self, server: Endpoint, route: str, body: JsonObject
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        key = server.api_key if route == "generate" else server.admin_key
        return self._http.post(f"{server.url}/{route}", json=body, headers={"Authorization": f"Bearer {key}"})

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            limit = f"rollout.request_timeout ({self._config.request_timeout:g} s)"
            raise _Failed(f"no reply within {limit}") from None
        except aiohttp.ClientError as error:
            raise _Failed(f"{type(error).__name__}: {error}") from None


def _placement(cache: KVCache) -> dict[str, int]:
    """The field that sends a request to this cache. Without it SGLang takes its DP ranks in turn."""
    return {"routed_dp_rank": cache.dp_rank} if cache.server.capacity.caches > 1 else {}


async def _read(response: aiohttp.ClientResponse) -> bytes:
    """A reply's body. Raises `Rejected` for HTTP 400, and `_Failed` for any other error."""
    if response.status == 200:
        return await response.read()
    text = f"HTTP {response.status}: {await response.text(errors='replace'):.300}"
    raise (Rejected if response.status == 400 else _Failed)(text)


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data)
    except ValueError as error:
        raise _Failed(f"its reply is not JSON: {error}") from None


def _checked(reply: JsonObject) -> JsonObject:
    reason = reply["meta_info"]["finish_reason"]
    # SGLang reports errors as aborts too. Unlike the abort of a pause, they have a status code.
    if reason["type"] == "abort" and reason.get("status_code"):
        raise (Rejected if reason["status_code"] == 400 else _Failed)(reason.get("message"))
    return reply


def _extend(generation: Generation, sampling: SamplingParams, reply: JsonObject) -> Any:
    """Decode a reply into its generation, and return its `meta_info`."""
    generation.extend(_checked(reply), sampling)
    return reply["meta_info"]
