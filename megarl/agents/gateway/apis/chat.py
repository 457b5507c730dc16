"""OpenAI's chat API: `POST /v1/chat/completions`."""

import json
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from megarl.agents.gateway.protocol import ApiError, ChatRequest, Event, Reply
from megarl.data.messages import Message, UnusableMessage, normalise

# These fields would constrain sampling, or ask for more than one reply. Only these values are served.
_ALLOWED_VALUES: dict[str, list[Any]] = {
    "n": [1],
    "logit_bias": [{}],
    "logprobs": [False],
    "functions": [[]],
}
# These fields do not affect a reply, so they are ignored without a warning.
_OF_NO_CONSEQUENCE = {"user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
# These fields do not affect a reply at these values. Any other value is ignored with a warning.
_NEUTRAL = {"top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "parallel_tool_calls": True}


class _Extensible(BaseModel):
    """A part of a request. It keeps unknown fields, which a chat template may use."""

    model_config = ConfigDict(extra="allow", strict=True)


class _Text(_Extensible):
    type: Literal["text"]
    text: str


class _Function(_Extensible):
    name: str
    arguments: str


class _Call(_Extensible):
    id: str = ""
    function: _Function


class _RequestMessage(_Extensible):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_Text] | str | None = None
    tool_calls: list[_Call] | None = None

    @model_validator(mode="after")
    def _has_content(self) -> "_RequestMessage":
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self


class _Named(_Extensible):
    name: str


class _Tool(_Extensible):
    type: Literal["function"]
    function: _Named


class _StreamOptions(_Extensible):
    include_usage: bool | None = None


class _NamedChoice(_Extensible):
    function: _Named


class _Format(_Extensible):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = {}


class _Body(_Extensible):
    model: str = ""
    messages: Annotated[list[_RequestMessage], Field(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice | None = None
    response_format: _Format | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=64)] | str | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: float | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


def read_request(raw: bytes) -> ChatRequest:
    """Parse a request's body. Raises `ApiError` if it is invalid, or asks for what cannot be served."""
    try:
        body = _Body.model_validate_json(raw)
    except ValidationError as failure:
        error = failure.errors()[0]
        # Pydantic puts the names of types among the keys.
        param = ".".join(str(key) for key in error["loc"] if "[" not in str(key)) or None
        raise ApiError(400, "invalid_value", f"{param or 'the body'}: {error['msg']}", param) from None
    extra = {name: value for name, value in (body.model_extra or {}).items() if value is not None}
    for name, allowed in _ALLOWED_VALUES.items():
        if extra.get(name, allowed[0]) not in allowed:
            only = " or ".join(map(json.dumps, allowed))
            raise ApiError(400, "unsupported_value", f"{name} can only be {only} here", name)
    try:
        messages = normalise(message.model_dump() for message in body.messages)
    except UnusableMessage as error:
        raise ApiError(400, "invalid_value", str(error), "messages") from None
    form = body.response_format
    if form and form.type != "text":
        messages = _asking_for_json(messages, form.json_schema.get("schema"))
    may_call = bool(body.tools) and body.tool_choice != "none"
    ignored = extra.keys() - _ALLOWED_VALUES.keys() - _OF_NO_CONSEQUENCE
    return ChatRequest(
        messages=messages,
        # From the raw body, since pydantic reorders keys and a chat template shows their order to the model.
        tools=json.loads(raw)["tools"] if body.tools else [],
        may_call=may_call,
        must_call=_required_tool(body),
        wants_json=bool(form and form.type != "text"),
        stop=tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop or [])),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        temperature=body.temperature,
        stream=bool(body.stream),
        # Otherwise any text may yet become part of a tool call, or be answered again.
        streams_text=bool(body.stream) and not may_call and not (form and form.type != "text"),
        stream_usage=bool(body.stream_options and body.stream_options.include_usage),
        ignored=tuple(sorted(name for name in ignored if extra[name] != _NEUTRAL.get(name))),
    )


def restated(raw: bytes, as_chat: Callable[[dict[str, Any]], dict[str, Any]]) -> ChatRequest:
    """Read another API's request. Its stream has the content at the end, once the reasoning is known."""
    try:
        chat = json.dumps(as_chat(json.loads(raw))).encode()
    except KeyError as error:
        raise ApiError(400, "invalid_value", f"the request needs {error!s:.80}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ApiError(
            400, "invalid_value", f"the request is not in this API's form: {error!s:.200}"
        ) from None
    return replace(read_request(chat), streams_text=False)


def _required_tool(body: _Body) -> str | None:
    if body.tool_choice in (None, "auto", "none"):
        return None
    name = body.tool_choice.function.name if isinstance(body.tool_choice, _NamedChoice) else ""
    if not any(name in ("", tool.function.name) for tool in body.tools or []):
        raise ApiError(400, "invalid_value", "tool_choice asks for a tool that is not offered", "tool_choice")
    return name


def _asking_for_json(messages: list[Message], schema: object) -> list[Message]:
    """The messages with the format in the system's, where it stays in place from turn to turn."""
    fitting = f" that fits this schema: {json.dumps(schema, ensure_ascii=False)}" if schema else "."
    system = messages.pop(0) if messages[0]["role"] == "system" else {"role": "system", "content": ""}
    text = f"{system['content']}\n\nGive your answer as one JSON object{fitting}"
    return [system | {"content": text.lstrip()}, *messages]


class ChatExchange:
    def __init__(self, raw: bytes, model: str, stored: dict[str, list[Message]]) -> None:
        self.request, self._sent = read_request(raw), 0  # characters of the content
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def whole(self, reply: Reply) -> dict[str, Any]:
        choice = {"index": 0, "message": reply.message, "finish_reason": reply.finish_reason}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def first_events(self) -> Iterator[Event]:
        yield self._chunk({"role": "assistant", "content": ""})

    def text_events(self, text: str) -> Iterator[Event]:
        self._sent += len(text)
        yield self._chunk({"content": text})

    def last_events(self, reply: Reply) -> Iterator[Event]:
        rest = (reply.message["content"] or "")[self._sent :]
        calls = [{"index": n} | call for n, call in enumerate(reply.message.get("tool_calls", []))]
        yield from (self._chunk({key: x}) for key, x in (("content", rest), ("tool_calls", calls)) if x)
        yield self._chunk({}, reply.finish_reason)
        if self.request.stream_usage:
            yield self._chunk({}) | {"choices": [], "usage": _usage(reply)}
        yield "[DONE]"

    def error_event(self, error: ApiError) -> Event:
        return self.error_body(error)

    @staticmethod
    def error_body(error: ApiError) -> dict[str, Any]:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}

    def _chunk(self, delta: Message, finish_reason: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}


def _usage(reply: Reply) -> dict[str, int]:
    counts = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
    return counts | {"total_tokens": sum(counts.values())}
