"""OpenAI's Responses API: `POST /v1/responses`."""

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any

from megarl.agents.gateway.apis.chat import ChatExchange, restated
from megarl.agents.gateway.protocol import ApiError, Event, Reasoning, Reply
from megarl.data.messages import Message

_TEXT_TYPES = ("input_text", "output_text")
_WITHOUT_EFFECT = ("include", "reasoning", "truncation")


class ResponsesExchange:
    def __init__(self, raw: bytes, model: str, stored: dict[str, list[Message]]) -> None:
        self._stored, self._numbers = stored, itertools.count()
        self._head: dict[str, Any] = {"id": _id("resp"), "object": "response", "created_at": int(time.time())}
        self._head |= {"model": model, "parallel_tool_calls": True, "error": None}
        self.request = restated(raw, self._as_chat)

    def whole(self, reply: Reply) -> dict[str, Any]:
        self._stored[self._head["id"]] = [*self._conversation, reply.message]
        counts = {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens}
        details = {"input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0}}
        usage = counts | details | {"output_tokens_details": {"reasoning_tokens": 0}}
        cut_off = reply.finish_reason == "length"
        return self._head | {
            "status": "incomplete" if cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "output": list(_items(reply)),
            "usage": usage | {"total_tokens": sum(counts.values())},
        }

    def first_events(self) -> Iterator[Event]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._head | {"status": "in_progress", "output": []})

    def text_events(self, text: str) -> Iterator[Event]:
        return iter(())

    def last_events(self, reply: Reply) -> Iterator[Event]:
        response = self.whole(reply)
        for index, item in enumerate(response["output"]):
            empty: dict[str, Any] = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
            yield self._event("output_item.added", output_index=index, item=item | empty)
            yield from self._item_events(item, item_id=item["id"], output_index=index)
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def error_event(self, error: ApiError) -> Event:
        return self._event("", code=error.code, message=str(error), param=error.param) | {"type": "error"}

    @staticmethod
    def error_body(error: ApiError) -> dict[str, Any]:
        return ChatExchange.error_body(error)

    def _item_events(self, item: dict[str, Any], **place: Any) -> Iterator[Event]:
        if item["type"] == "function_call":
            yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
            yield self._event(
                "function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"]
            )
            return
        [part], place = item["content"], place | {"content_index": 0}
        yield self._event("content_part.added", **place, part=part | {"text": ""})
        yield self._event(f"{part['type']}.delta", **place, delta=part["text"], logprobs=[])
        yield self._event(f"{part['type']}.done", **place, text=part["text"], logprobs=[])
        yield self._event("content_part.done", **place, part=part)

    def _event(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields

    def _as_chat(self, body: dict[str, Any]) -> dict[str, Any]:
        if (previous := body.pop("previous_response_id", None)) and previous not in self._stored:
            raise ApiError(
                400, "invalid_value", "no response of this episode has that id", "previous_response_id"
            )
        for name in ("conversation", "prompt", "background"):
            if body.pop(name, None):
                raise ApiError(400, "unsupported_value", f"{name} is not served here", name)
        given, instructions = body.pop("input"), body.pop("instructions", None)
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        self._conversation = [*self._stored.get(previous, []), *_messages(items)]
        system = [{"role": "system", "content": instructions}] if instructions else []
        tools, choice = body.pop("tools", None) or [], body.pop("tool_choice", None) or "auto"
        self._head |= {"tools": tools, "tool_choice": choice, "instructions": instructions}
        form = (body.pop("text", None) or {}).get("format")
        functions = (
            {k: tool[k] for k in ("name", "description", "parameters") if k in tool} for tool in tools
        )
        return {
            "messages": [*system, *self._conversation],
            "tools": [
                {"type": tool["type"], "function": each} for tool, each in zip(tools, functions, strict=True)
            ],
            "tool_choice": choice if isinstance(choice, str) else {"function": choice},
            "response_format": form and {"type": form["type"], "json_schema": form},
            "max_tokens": body.pop("max_output_tokens", None),
        } | {key: value for key, value in body.items() if key not in _WITHOUT_EFFECT}


def _messages(items: list[dict[str, Any]]) -> list[Message]:
    """Input items as chat messages. A reply's reasoning, text and calls are items of one message."""
    messages: list[Message] = []
    for item in items:
        kind = item.get("type", "message")
        if kind == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item["call_id"], "content": _parts(item["output"])}
            )
            continue
        if kind not in ("message", "reasoning", "function_call"):
            raise ApiError(
                400, "unsupported_value", f"an item of type {kind!r:.40} is not served here", "input"
            )
        if kind == "message" and item["role"] != "assistant":
            messages.append({"role": item["role"], "content": _parts(item["content"])})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        if kind == "function_call":
            call = {
                "id": item["call_id"],
                "type": "function",
                "function": {x: item[x] for x in ("name", "arguments")},
            }
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "reasoning":
            thought = "".join(part["text"] for part in item.get("content") or [])
            messages[-1]["content"] += _parts(Reasoning.restored(thought, item.get("encrypted_content")))
        else:
            messages[-1]["content"] += _parts(item["content"])
    return messages


def _parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [part | {"type": "text"} if part["type"] in _TEXT_TYPES else part for part in content]


def _items(reply: Reply) -> Iterator[dict[str, Any]]:
    if reply.reasoning.closing:
        thought = {"type": "reasoning_text", "text": reply.reasoning.thought}
        fields = {"summary": [], "content": [thought], "encrypted_content": reply.reasoning.signature}
        yield {"type": "reasoning", "id": _id("rs")} | fields
    if reply.answer or "tool_calls" not in reply.message:
        text = {"type": "output_text", "text": reply.answer, "annotations": []}
        yield {
            "type": "message",
            "id": _id("msg"),
            "role": "assistant",
            "status": "completed",
            "content": [text],
        }
    for call in reply.message.get("tool_calls", []):
        head = {"type": "function_call", "id": _id("fc"), "call_id": call["id"], "status": "completed"}
        yield head | call["function"]


def _id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"
