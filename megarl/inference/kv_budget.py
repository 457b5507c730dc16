"""Counting what requests take of a server's KV cache, so that it is never asked for more than it holds.

SGLang admits more than fits, and then *retracts* requests, which costs them their routes and, at a weight
sync, their tokens. Reserving each response's longest length would prevent that, but leave the cache mostly
empty. So a response is asked for in *stretches*, and reserves only its context and its next stretch:

    |------ prompt ------|-- sampled --|- stretch -|      one response
                         |- sampled -|- stretch -|        another of its group: the prompt counts once
"""

from collections import Counter
from typing import NamedTuple

from megarl.records import Endpoint

LONGEST_STRETCH = 2048  # tokens. It bounds a reply's size, and what is lost with a server that dies.
_SHORTEST_STRETCH = 4
_SLACK = 6  # a stretch is this many times shorter than the response's share of a crowded cache


class Prefix(NamedTuple):
    """A prompt as a cache holds it. Requests with an equal one share its keys and values."""

    digest: int
    length: int
    version: int | None = None  # the policy version that it is cached under


class TokenCount:
    """The tokens of some requests together, with each prefix counted once."""

    def __init__(self) -> None:
        self.tokens = self.requests = 0
        self._users = Counter[Prefix]()

    def cost(self, prefix: Prefix, own: int) -> int:
        """What a request would add that has `own` tokens after its prefix."""
        return own if self._users[prefix] else own + prefix.length

    def add(self, prefix: Prefix, own: int) -> None:
        self.tokens += self.cost(prefix, own)
        self.requests += 1
        self._users[prefix] += 1

    def remove(self, prefix: Prefix, own: int) -> None:
        self._users[prefix] -= 1
        if not self._users[prefix]:
            del self._users[prefix]
        self.requests -= 1
        self.tokens -= self.cost(prefix, own)


class KVCache:
    """One worker's share of one KV cache. A server has one cache, or with DP attention one for each rank."""

    def __init__(self, server: Endpoint, dp_rank: int, workers: int) -> None:
        self.server, self.dp_rank = server, dp_rank
        self.max_tokens = max(server.capacity.tokens // workers, 1)
        # One place stays free for the request with which a pause waits for the last prefill.
        self.max_requests = max(server.capacity.requests // workers - 1, 1)
        self.reserved = TokenCount()

    def footprint(self, prefix: Prefix, after: int) -> tuple[Prefix, int]:
        """What a request with so many tokens `after` its prompt takes here: a shared part, and its own."""
        capacity = self.server.capacity
        # Only whole pages are shared, and SGLang wants one page to spare for each request.
        shared = prefix.length - prefix.length % capacity.page if capacity.shares_prefixes else 0
        own = prefix.length - shared + after
        return prefix._replace(length=shared), own + -own % capacity.page + capacity.page

    def fits(self, prefix: Prefix, own: int) -> bool:
        """Whether there is room. A request that is alone always goes, and the server may refuse it."""
        tokens, requests = self.reserved.tokens + self.reserved.cost(prefix, own), self.reserved.requests
        return not requests or (tokens <= self.max_tokens and requests < self.max_requests)

    def crowded_stretch(self, sampled: int, contenders: int) -> int:
        """The next stretch of a response that has `sampled` tokens, when not all `contenders` fit at once.

        It is short enough that most of what is reserved is in use, and long enough to need few requests.
        """
        share = self.max_tokens // min(contenders, self.max_requests)
        return max(max(share, sampled) // _SLACK, _SHORTEST_STRETCH)
