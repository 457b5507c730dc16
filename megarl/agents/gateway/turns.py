"""One turn of an episode: from a chat request to token ids, through the servers, and into the trie."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from megarl.agents.gateway import demands
from megarl.agents.gateway.episodes import Episode
from megarl.agents.gateway.protocol import ApiError, ChatRequest, Reasoning, Reply
from megarl.agents.gateway.text import Codec, TokenReader
from megarl.agents.gateway.tools import ToolParser, fingerprint
from megarl.agents.gateway.trie import Recalled
from megarl.config.agent import AgentConfig
from megarl.data.messages import UnusableMessage
from megarl.data.tokenizer import Tokenizer
from megarl.inference.client import InferenceClient, Rejected
from megarl.inference.generation import Generation
from megarl.rewards.failures import Notices

# The servers see only ids, so the gateway itself decodes text and looks for stop strings. A reply that is
# streamed, or has stop strings, is therefore generated in stretches. Each is as long as the reply so far,
# within these bounds, and the prefix cache makes it cheap to continue.
_SHORTEST_STRETCH, _LONGEST_STRETCH = 8, 128


@dataclass(frozen=True)
class _Context:
    """A request's prompt: its templated text, the part of that which the trie knows, and all its ids."""

    text: str
    recalled: Recalled
    ids: list[int]
    opening: str  # the start of the reply, if the gateway has written one; it ends the text


class Turns:
    """Answers chat requests by generating on the servers, and records each as a turn of its episode."""

    def __init__(
        self,
        config: AgentConfig,
        tokenizer: Tokenizer,
        parser: ToolParser,
        client: InferenceClient,
        notices: Notices,
    ) -> None:
        self._config, self._tokenizer, self._client, self._notices = config, tokenizer, client, notices
        self._codec, self._parser = Codec(tokenizer), parser

    def start(
        self, episode: Episode, request: ChatRequest, on_text: Callable[[str], None]
    ) -> asyncio.Task[Reply]:
        """Start answering a request, in a task that belongs to the episode and goes on if its client leaves.

        If the request is streamed, `on_text` is called with "" once it is accepted, and then with each part
        of the content.
        """
        if episode.requests == self._config.max_turns:
            limit = f"the episode has made {episode.requests} requests (agent.max_turns)"
            raise episode.run_out("episode_too_long", limit)
        self._warn(episode, request)
        episode.requests += 1

        def done(task: asyncio.Task[Reply]) -> None:
            episode.pending.remove(task)
            error = None if task.cancelled() else task.exception()
            if isinstance(error, Exception) and not isinstance(error, ApiError):
                episode.fault = episode.fault or error

        task = asyncio.create_task(self._answer(episode, request, episode.requests, on_text))
        episode.pending.add(task)
        task.add_done_callback(done)
        return task

    async def _answer(
        self, episode: Episode, request: ChatRequest, number: int, on_text: Callable[[str], None]
    ) -> Reply:
        """Answer the episode's `number`-th request: freely, and again from an opening if that will not do."""
        context = await asyncio.to_thread(self._context, episode, request)
        reply = await self._run_turn(episode, request, context, number, on_text)
        if not demands.is_met(request, reply) and (
            opening := demands.opening(request, context.text, self._tokenizer.template, self._parser.replies)
        ):
            context = await asyncio.to_thread(self._context, episode, request, opening)
            reply = await self._run_turn(episode, replace(request, stream=False), context, number, on_text)
        episode.last_exchange = request, reply
        return reply

    async def _run_turn(
        self,
        episode: Episode,
        request: ChatRequest,
        context: _Context,
        number: int,
        on_text: Callable[[str], None],
    ) -> Reply:
        """Generate and store one turn."""
        max_tokens = self._admit(episode, request, context)
        parent = context.recalled.parent
        entropy = [episode.seed, number, 1] if context.opening else [episode.seed, number]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)
        generation = Generation(context.ids, seed, known_rows=parent.end - 1 if parent else 0)
        has_markers = request.may_call or bool(self._parser.replies.thought_field)
        reader = TokenReader(self._codec, context.ids, request.stop, show_special=has_markers)
        # Reserve room for the longest reply, so that parallel requests cannot exceed `agent.max_tokens`.
        episode.size += max_tokens
        try:
            await self._generate(episode, request, generation, reader, max_tokens, on_text)
        finally:
            episode.size -= max_tokens - reader.tokens
        text = context.opening + reader.text
        message = {"role": "assistant", "content": text}
        if request.may_call:
            message = await asyncio.to_thread(self._parser.message, text, request.tools)

        # Nothing is awaited from here on, so a turn is stored whole or not at all.
        ending: Literal["stop", "length"] = "stop" if generation.stopped else "length"
        reasoning = self._parser.reasoning(message["content"] or "")
        reply = Reply(message, ending, len(context.ids), reader.tokens, reasoning, reader.stop_string)
        if "tool_calls" in message:
            reply = replace(reply, finish_reason="tool_calls")
        elif request.wants_json:  # a client parses all of the content
            reply = replace(reply, message=message | {"content": reply.answer}, reasoning=Reasoning())
        if (shown := self._parser.for_template(reply, text)) != reply.message:
            episode.replies[fingerprint(reply.message)] = shown
        if episode.trie:
            episode.trie.add(context.recalled, context.text, generation, reader.pieces)
        episode.note(number, request, reply, generation)
        return reply

    def _context(self, episode: Episode, request: ChatRequest, opening: str = "") -> _Context:
        """Apply the chat template, and tokenise the part of the text that the trie has no ids for."""
        messages = [episode.replies.get(fingerprint(message), message) for message in request.messages]
        try:
            text = self._tokenizer.template.render(messages, request.tools) + opening
        except UnusableMessage as error:
            raise ApiError(400, "invalid_value", str(error), "messages") from None
        recalled = episode.trie.recall(text, self._codec.splits_added_token) if episode.trie else Recalled()
        known, new_text = recalled.ids, text[recalled.characters :]
        if self._tokenizer.far_exceeds(new_text, episode.longest):
            raise _beyond_context(episode, f"more than {2 * episode.longest}")
        ids = known + self._codec.encode(new_text, continues=bool(known))
        if not ids:
            raise ApiError(400, "invalid_value", "the messages make no tokens", "messages")
        return _Context(text, recalled, ids, opening)

    def _admit(self, episode: Episode, request: ChatRequest, context: _Context) -> int:
        """Count the prompt against the episode's limits, and return the most tokens that the reply may have.

        Raises `ApiError` if there is no room for a reply.
        """
        length, parent = len(context.ids), context.recalled.parent
        if length >= episode.longest:
            raise _beyond_context(episode, str(length))
        # A fork trains as a sequence of its own, so all its tokens count again.
        counted = parent.end if parent and episode.trie and episode.trie.is_leaf(parent) else 0
        added = length - counted
        room = self._config.max_tokens - episode.size - added if episode.trie else episode.longest
        if room < 1:
            limit = f"the episode would have more than {self._config.max_tokens} tokens (agent.max_tokens)"
            raise episode.run_out("episode_too_long", limit)
        episode.size += added
        return min(
            request.max_tokens or room, room, episode.longest - length, episode.sampling.max_new_tokens
        )

    async def _generate(
        self,
        episode: Episode,
        request: ChatRequest,
        generation: Generation,
        reader: TokenReader,
        max_tokens: int,
        on_text: Callable[[str], None],
    ) -> None:
        """Sample the reply into `generation` and `reader`, and drop any tokens past a stop string."""
        streams_text, streamed = request.streams_text, 0  # characters
        if request.stream:
            on_text("")
        while not reader.stopped and not generation.stopped and reader.tokens < max_tokens:
            stretch = min(max(reader.tokens, _SHORTEST_STRETCH), _LONGEST_STRETCH)
            until = min(reader.tokens + stretch, max_tokens) if streams_text or request.stop else max_tokens
            try:
                await self._client.complete(
                    generation, replace(episode.sampling, max_new_tokens=until), episode.session
                )
            except Rejected as error:
                if "length" in (refusal := f"the server refuses it: {error}"):
                    raise episode.run_out("context_length_exceeded", refusal) from None
                raise ApiError(400, "invalid_value", refusal) from None
            reader.read(generation.tokens)
            if streams_text and reader.settled > streamed:
                on_text(reader.text[streamed : reader.settled])
                streamed = reader.settled
        reader.finish()
        if reader.stopped:
            generation.stop_after(reader.tokens)

    def _warn(self, episode: Episode, request: ChatRequest) -> None:
        """Tell the user, once each, about the settings of a request that have no effect."""
        for name in request.ignored:
            self._notices.once(f"the agent sets {name!r:.40}, which the gateway ignores")
        if request.tools and not self._tokenizer.template.shows_tools:
            self._notices.once(
                "the agent offers tools, but the chat template does not show them to the model"
            )
        if episode.trie and request.temperature not in (None, episode.sampling.temperature):
            self._notices.once("the agent sets a temperature, but rollout.temperature is what is used")


def _beyond_context(episode: Episode, tokens: str) -> ApiError:
    # Agent libraries look for these very words.
    limit = f"This model's maximum context length is {episode.longest} tokens"
    return episode.run_out("context_length_exceeded", f"{limit}; the messages have {tokens}", "messages")
