"""What the gateway's core acts on and answers with, whichever API a request came by."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from megarl.data.messages import Message


class ApiError(Exception):
    """An error that the agent receives as an HTTP response, in its API's format."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


@dataclass(frozen=True)
class ChatRequest:
    """A validated request, reduced to what the gateway acts on."""

    messages: list[Message]  # normalised
    tools: list[dict[str, Any]] = field(default_factory=list)
    may_call: bool = False  # whether the reply is parsed for tool calls
    must_call: str | None = None  # the name of the tool that the reply must call; "" is any
    wants_json: bool = False  # unless it calls a tool, the reply must be a JSON object
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    temperature: float | None = None
    stream: bool = False
    streams_text: bool = False  # the content is sent as it comes, and not at the stream's end
    stream_usage: bool = False
    ignored: tuple[str, ...] = ()  # fields that would have changed another server's reply


class Reasoning(NamedTuple):
    """The start of a reply, up to its answer: `<think>`, the thought, and `</think>` with any white space."""

    opening: str = ""
    thought: str = ""
    closing: str = ""

    @property
    def signature(self) -> str:
        """What a client sends back with the thought, from which `restored` gives the very text again."""
        return json.dumps([self.opening, self.closing])

    @classmethod
    def restored(cls, thought: str, signature: str | None) -> str:
        try:
            opening, closing = json.loads(signature or "")
            return "".join([opening, thought, closing])
        except (ValueError, TypeError):
            raise ApiError(400, "invalid_value", "reasoning must come back with its signature") from None


@dataclass(frozen=True)
class Reply:
    """The assistant's message for one turn, with why it ended and its token counts."""

    message: Message
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    completion_tokens: int
    reasoning: Reasoning = field(default_factory=Reasoning)  # with which the message's content begins
    stop_string: str | None = None

    @property
    def answer(self) -> str:
        """The content after its reasoning."""
        return str(self.message["content"] or "").removeprefix("".join(self.reasoning))


type Event = dict[str, Any] | str


class Exchange(Protocol):
    """One request in one API, and the forms of its reply. Making one of a bad body raises `ApiError`."""

    request: ChatRequest

    def __init__(self, raw: bytes, model: str, stored: dict[str, list[Message]]) -> None:
        """`stored` has the episode's conversations that a later request may refer to, by id."""

    def whole(self, reply: Reply) -> dict[str, Any]: ...

    def first_events(self) -> Iterator[Event]:
        """The start of a stream, once the request has been accepted."""

    def text_events(self, text: str) -> Iterator[Event]: ...

    def last_events(self, reply: Reply) -> Iterator[Event]: ...

    def error_event(self, error: ApiError) -> Event: ...

    @staticmethod
    def error_body(error: ApiError) -> dict[str, Any]: ...
