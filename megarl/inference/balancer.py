"""The queue in front of the servers: which request goes where, when, and for how many tokens.

    Ticket --> waits, oldest group first --> Grant: a cache and a stretch --> the server --> reply
                 ^                                                                             |
                 `-------------------------- the response is not finished ---------------------'

A ticket keeps its grant until it queues again, so a younger group cannot take its room in between.
`kv_budget.py` says what fits.
"""

import asyncio
import bisect
import contextlib
import itertools
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

from megarl.inference.kv_budget import LONGEST_STRETCH, KVCache, Prefix, TokenCount
from megarl.inference.stopwatch import Stopwatch
from megarl.records import Endpoint

_WORTH_PREFILLING_ONCE = 32  # tokens: a shorter prompt costs less than the request that would save it


@dataclass(eq=False)
class ServerAffinity:
    """What a group's requests have in common. They go to one cache, which then has their prompt."""

    priority: tuple[int, ...] = ()  # the lowest goes first
    responses: int = 1
    survives_sync: bool = False  # keep the cache even after a sync has emptied it, as an agent's episodes do
    cache: KVCache | None = None
    version: int = -1  # the policy version at which `cache` was chosen
    prefills: dict[tuple[KVCache, Prefix], asyncio.Event] = field(default_factory=dict)  # set once done


@dataclass(eq=False)
class Session:
    """What the requests of one response have in common, over all its stretches and an agent's turns."""

    affinity: ServerAffinity = field(default_factory=ServerAffinity)
    cache_version: int | None = None  # the oldest policy version that its cached context may come from
    first_prompt: int | None = None  # its digest. Only this one is likely to be the whole group's.
    queued: Stopwatch | None = None  # runs while a request waits for room
    waiting: int = 0

    def queued_seconds(self) -> float:
        return self.queued.seconds() if self.queued else 0.0


@dataclass(frozen=True)
class Grant:
    """Room in a cache for one stretch of a response."""

    cache: KVCache
    tokens: int  # the most that may be sampled
    version: int  # the servers' policy version when it was given
    footprint: tuple[Prefix, int]
    prefill: asyncio.Event | None  # the group's prefill, which the request must wait for unless it `leads`
    leads: bool
    alone: bool  # the request must not join a batch


@dataclass(eq=False)
class Ticket:
    """One response's place in the queue, for as long as it is being generated."""

    session: Session
    prompt: Prefix
    longest: int  # the most tokens that it may have after the prompt
    order: tuple[tuple[int, ...], int]
    sampled: int = 0
    avoid: Endpoint | None = None  # where it has just failed; chosen only if there is no other server
    alone: bool = False  # it has failed, perhaps because of its batch
    grant: Grant | None = None
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class LoadBalancer:
    """One worker's queue. It starts paused, since a new server has dummy weights until its first sync.

    Each of the `workers` has an equal share of every cache. With `keeps_caches`, a sync does not empty them.
    """

    def __init__(self, workers: int = 1, *, keeps_caches: bool = False) -> None:
        self.serving = Stopwatch()  # runs while requests may be sent
        self._workers, self._keeps_caches = workers, keeps_caches
        self._caches: list[KVCache] = []
        self.version, self._paused = -1, True
        self._waiting: list[Ticket] = []  # in order
        self._demand = TokenCount()  # of all tickets, each at its longest
        self._numbers = itertools.count()
        self._requests: dict[asyncio.Timeout, Endpoint] = {}  # expiring a timeout interrupts its request
        self._dispatch_is_due = False

    @property
    def waiting(self) -> int:
        """How many requests are in the queue."""
        return len(self._waiting)

    def pause(self) -> None:
        """Make new requests wait. Those in flight go on."""
        self._paused = True
        self.serving.run(False)

    def resume(self, version: int) -> None:
        """Let requests go again, now that the servers have this policy version."""
        self.version, self._paused = version, False
        self._changed()

    def set_servers(self, servers: list[Endpoint]) -> None:
        """Replace the servers in service, and interrupt the requests in flight to any other.

        Those would not fail by themselves: a hung server might never close its connections.
        """
        known = {(cache.server, cache.dp_rank): cache for cache in self._caches}
        self._caches = [
            known.get((server, rank)) or KVCache(server, rank, self._workers)
            for server in servers
            for rank in range(server.capacity.caches)
        ]
        for timeout, server in self._requests.items():
            if server not in servers and not timeout.expired():
                timeout.reschedule(0)
        self._changed()

    @contextlib.contextmanager
    def ticket(self, session: Session, prompt: list[int], longest: int) -> Iterator[Ticket]:
        """A place in the queue, for a response of up to `longest` tokens to this prompt."""
        prefix = Prefix(hash(tuple(prompt)), len(prompt))
        if session.queued is None:
            session.queued, session.first_prompt = Stopwatch(self.serving.seconds), prefix.digest
        ticket = Ticket(session, prefix, longest, (session.affinity.priority, next(self._numbers)))
        self._demand.add(prefix, longest)
        try:
            yield ticket
        finally:
            self._demand.remove(prefix, longest)
            self.release(ticket)

    async def admit(self, ticket: Ticket, sampled: int) -> Grant:
        """Wait until the stretch after `sampled` tokens may be sent. Send it before awaiting anything."""
        ticket.sampled = sampled
        while True:
            grant = await self._wait_for_room(ticket)
            if grant.prefill and not grant.leads:
                await grant.prefill.wait()
            if not self._paused and grant.version == self.version and grant.cache in self._caches:
                if ticket.session.cache_version is None:
                    ticket.session.cache_version = grant.version
                return grant

    def release(self, ticket: Ticket) -> None:
        """Give back a ticket's room, if it has any."""
        if grant := ticket.grant:
            ticket.grant = None
            grant.cache.reserved.remove(*grant.footprint)
            if grant.prefill and grant.leads:
                grant.prefill.set()
        self._changed()

    @contextlib.asynccontextmanager
    async def while_in_service(self, server: Endpoint) -> AsyncIterator[None]:
        """Interrupt the block with `TimeoutError` if the server is taken out of service."""
        async with asyncio.timeout(None) as timeout:
            self._requests[timeout] = server
            try:
                yield
            finally:
                del self._requests[timeout]

    @contextlib.asynccontextmanager
    async def time_limit(self, session: Session, seconds: float) -> AsyncIterator[asyncio.Timeout]:
        """Raise `TimeoutError` after so many seconds, not counting pauses or the session's queueing."""

        async def watch(end: float) -> None:
            while (left := end + session.queued_seconds() - self.serving.seconds()) > 0:
                await asyncio.sleep(max(left, 0.01))
            limit.reschedule(0)

        async with asyncio.timeout(None) as limit:
            watching = asyncio.create_task(watch(self.serving.seconds() + seconds))
            try:
                yield limit
            finally:
                watching.cancel()

    async def _wait_for_room(self, ticket: Ticket) -> Grant:
        self.release(ticket)
        ticket.granted.clear()
        bisect.insort(self._waiting, ticket, key=lambda each: each.order)
        _count_waiting(ticket.session, +1)
        try:
            await ticket.granted.wait()
        finally:
            _count_waiting(ticket.session, -1)
            if not ticket.granted.is_set():
                self._waiting.remove(ticket)
        assert ticket.grant is not None
        return ticket.grant

    def _changed(self) -> None:
        """Dispatch once the tasks that are ready have run, so that a group's tickets are seen together."""
        self.serving.run(not self._paused and bool(self._caches))
        if not self._dispatch_is_due:
            self._dispatch_is_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        """Grant room in order. No ticket overtakes an older one that waits for the same cache."""
        self._dispatch_is_due = False
        if self._paused:
            return
        open_caches, still_waiting = dict.fromkeys(self._caches), []
        is_crowded = self._demand.tokens > sum(cache.max_tokens for cache in self._caches)
        for place, ticket in enumerate(self._waiting):
            if not open_caches:
                still_waiting += self._waiting[place:]
                break
            cache = self._cache_for(ticket, list(open_caches))
            if cache not in open_caches or not self._grant(ticket, cache, is_crowded):
                open_caches.pop(cache, None)
                still_waiting.append(ticket)
        self._waiting = still_waiting

    def _cache_for(self, ticket: Ticket, open_caches: list[KVCache]) -> KVCache:
        """The group's cache, or the emptiest if it has none or would lose nothing by moving."""
        affinity = ticket.session.affinity
        kept = self._keeps_caches or affinity.survives_sync or affinity.version == self.version
        if kept and (cache := affinity.cache) and cache in self._caches and cache.server != ticket.avoid:
            return cache
        return min(
            open_caches,
            key=lambda each: (each.server == ticket.avoid, each.reserved.tokens / each.max_tokens),
        )

    def _grant(self, ticket: Ticket, cache: KVCache, is_crowded: bool) -> bool:
        """Reserve the ticket's next stretch in this cache, or return False if it does not fit."""
        session, affinity = ticket.session, ticket.session.affinity
        version = session.cache_version if self._keeps_caches else None
        prefix = ticket.prompt._replace(version=self.version if version is None else version)
        tokens = min(ticket.longest - ticket.sampled, LONGEST_STRETCH)
        if is_crowded:
            contenders = -(-self._demand.requests // len(self._caches))
            tokens = min(tokens, cache.crowded_stretch(ticket.sampled, contenders))
        footprint = cache.footprint(prefix, ticket.sampled + tokens)
        if not cache.fits(*footprint):
            return False
        cache.reserved.add(*footprint)
        affinity.cache, affinity.version = cache, self.version

        # Requests that reach a server together each prefill the prompt. So one goes ahead, for one token.
        prefill, leads = None, False
        is_shared = affinity.responses > 1 and prefix.digest == session.first_prompt
        if is_shared and footprint[0].length >= _WORTH_PREFILLING_ONCE:
            leads = (cache, prefix) not in affinity.prefills
            prefill = affinity.prefills.setdefault((cache, prefix), asyncio.Event())
        ticket.grant = Grant(
            cache, 1 if leads else tokens, self.version, footprint, prefill, leads, ticket.alone
        )
        ticket.granted.set()
        return True


def _count_waiting(session: Session, change: int) -> None:
    assert session.queued is not None
    session.waiting += change
    session.queued.run(session.waiting > 0)
