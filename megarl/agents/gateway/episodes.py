"""The state of each running episode, and the store that finds it by its API key."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from megarl.agents.gateway.protocol import ApiError, ChatRequest, Reply
from megarl.agents.gateway.tools import fingerprint
from megarl.agents.gateway.trie import TurnTrie
from megarl.data.messages import Message
from megarl.inference.balancer import Session
from megarl.inference.generation import Generation, SamplingParams


@dataclass
class Episode:
    """One run of an agent on one prompt: its limits, its turns so far, and its transcript."""

    sampling: SamplingParams
    longest: int  # the most tokens that one sequence may have
    seed: int
    session: Session
    trie: TurnTrie | None  # None in an evaluation, which keeps no tokens
    key: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)
    expires: float = float("inf")  # when the key stops working, by the store's clock
    requests: int = 0
    size: int = 0  # tokens in all its sequences
    pending: set[asyncio.Task[Reply]] = field(default_factory=set)  # turns that are being generated
    # By its `fingerprint`, each reply that the chat template must get in another form than the agent did.
    replies: dict[Hashable, Message] = field(default_factory=dict)
    fault: Exception | None = None  # an error of megarl or the servers, not of the agent; it ends the run

    stored: dict[str, list[Message]] = field(default_factory=dict)  # for `previous_response_id`
    last_exchange: tuple[ChatRequest, Reply] | None = None
    conversations: list[list[Message]] = field(default_factory=list)  # the latest request's comes last
    tools: list[dict[str, Any]] = field(default_factory=list)
    sampled_tokens: int = 0
    truncated: bool = False
    ran_out: bool = False  # a request was refused for want of context, tokens or turns
    last: Generation | None = None  # the reply to the latest request
    _last_number: int = 0  # of the request that `last` answers, counting from 1

    def run_out(self, code: str, message: str, param: str | None = None) -> ApiError:
        """Mark the episode as having reached a limit, and return the error that refuses the request."""
        self.ran_out = self.truncated = True
        return ApiError(400, code, message, param)

    def note(self, number: int, request: ChatRequest, reply: Reply, generation: Generation) -> None:
        """Add the episode's `number`-th request and its reply to the transcript and the totals.

        The latest request replaces the conversations that it continues. The others stay, as forks.
        """
        if number >= self._last_number:
            asked = [fingerprint(message) for message in request.messages]
            others = [c for c in self.conversations if list(map(fingerprint, c)) != asked[: len(c)]]
            self.last, self._last_number = generation, number
            self.conversations = [*others, [*request.messages, reply.message]]
        else:  # An earlier request finished late, as when its client gave up on it and asked again.
            self.conversations.insert(-1, [*request.messages, reply.message])
        self.tools = request.tools or self.tools
        self.sampled_tokens += reply.completion_tokens
        self.truncated |= reply.finish_reason == "length"

    @property
    def last_reply(self) -> str:
        return (self.conversations[-1][-1]["content"] or "") if self.conversations else ""

    def transcript(self) -> dict[str, Any]:
        """The last conversation, the other ones and the tools, as an evaluation writes them out."""
        *forks, last = self.conversations or [[]]
        return {"messages": last, "forks": forks, "tools": self.tools}

    async def finalize(self) -> None:
        """Take no more requests, and wait for the turns that go on after their client has left."""
        self.expires = float("-inf")
        if self.pending:
            await asyncio.wait(self.pending)


class EpisodeStore:
    """The running episodes, by API key. `clock` is what their time limits are measured by."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._episodes: dict[str, Episode] = {}
        self._clock = clock

    def __len__(self) -> int:
        return len(self._episodes)

    @contextlib.contextmanager
    def holding(self, episode: Episode, seconds: float) -> Iterator[None]:
        """Make the episode's key valid during the block, for `seconds` at most.

        Leaving the block cancels the turns that are still being generated.
        """
        episode.expires = self._clock() + seconds
        self._episodes[episode.key] = episode
        try:
            yield
        finally:
            self._release(episode)

    def find(self, key: str) -> Episode | None:
        """The episode with this key, or None if there is none or its time is up."""
        episode = self._episodes.get(key)
        return episode if episode and self.seconds_left(episode) > 0 else None

    def seconds_left(self, episode: Episode) -> float:
        """How long the episode may still run. The time that its requests wait for a server is not counted."""
        return episode.expires + episode.session.queued_seconds() - self._clock()

    def _release(self, episode: Episode) -> None:
        del self._episodes[episode.key]
        episode.expires = float("-inf")
        for turn in episode.pending:
            turn.cancel()
