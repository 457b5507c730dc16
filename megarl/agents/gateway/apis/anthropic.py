"""Anthropic's Messages API: `POST /v1/messages`."""

import json
import secrets
from collections.abc import Iterator
from typing import Any

from megarl.agents.gateway.apis.chat import restated
from megarl.agents.gateway.protocol import ApiError, Event, Reasoning, Reply
from megarl.data.messages import Message, parse_json_text

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 500: "api_error"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class MessagesExchange:
    def __init__(self, raw: bytes, model: str, stored: dict[str, list[Message]]) -> None:
        self.request = restated(raw, _as_chat)
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def whole(self, reply: Reply) -> dict[str, Any]:
        return self._head | {"content": list(_blocks(reply)), **_ending(reply), "usage": _usage(reply)}

    def first_events(self) -> Iterator[Event]:
        empty: dict[str, Any] = {
            "content": [],
            "stop_reason": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }
        yield {"type": "message_start", "message": self._head | empty}

    def text_events(self, text: str) -> Iterator[Event]:
        return iter(())

    def last_events(self, reply: Reply) -> Iterator[Event]:
        for index, block in enumerate(_blocks(reply)):
            if block["type"] == "tool_use":
                empty: dict[str, Any] = {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            else:
                empty = {key: "" for key in block if key != "type"}
                deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty]
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": each} for each in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)}
        yield {"type": "message_stop"}

    def error_event(self, error: ApiError) -> Event:
        return self.error_body(error)

    @staticmethod
    def error_body(error: ApiError) -> dict[str, Any]:
        # Agent libraries look for these very words.
        message = f"prompt is too long: {error}" if error.code == "context_length_exceeded" else str(error)
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


def _as_chat(body: dict[str, Any]) -> dict[str, Any]:
    messages = [{"role": "system", "content": system}] if (system := body.pop("system", None)) else []
    messages += [message for each in body.pop("messages") for message in _messages(each)]
    if messages and messages[-1]["role"] == "assistant":
        raise ApiError(400, "unsupported_value", "the last message cannot be the assistant's", "messages")
    choice = body.pop("tool_choice", None) or {"type": "auto"}
    form = (body.pop("output_config", None) or {}).get("format") or body.pop("output_format", None)
    tools = [
        {"name": tool["name"], "description": tool.get("description", ""), "parameters": tool["input_schema"]}
        for tool in body.pop("tools", None) or []
    ]
    body.pop("thinking", None)  # whether the model reasons is for data.chat_template_args to say
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": tool} for tool in tools],
        "tool_choice": {"function": choice} if choice["type"] == "tool" else _CHOICES[choice["type"]],
        "response_format": form and {"type": "json_schema", "json_schema": form},
        "stop": body.pop("stop_sequences", None),
    } | body


def _messages(message: dict[str, Any]) -> Iterator[Message]:
    """A message as chat messages. Each tool's result is one of its own."""
    role, blocks = message["role"], message["content"]
    if isinstance(blocks, str):
        yield {"role": role, "content": blocks}
        return
    parts, calls = [], []
    for block in blocks:
        if block["type"] == "tool_result":
            yield {
                "role": "tool",
                "tool_call_id": block["tool_use_id"],
                "content": block.get("content") or "",
            }
        elif block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": json.dumps(block["input"], ensure_ascii=False)}
            calls.append({"id": block["id"], "type": "function", "function": function})
        elif block["type"] == "thinking":
            parts.append({"type": "text", "text": Reasoning.restored(block["thinking"], block["signature"])})
        else:
            parts.append(block)
    if parts or role == "assistant":
        yield {"role": role, "content": parts, "tool_calls": calls or None}


def _blocks(reply: Reply) -> Iterator[dict[str, Any]]:
    if reply.reasoning.closing:
        yield {
            "type": "thinking",
            "thinking": reply.reasoning.thought,
            "signature": reply.reasoning.signature,
        }
    if reply.answer or "tool_calls" not in reply.message:
        yield {"type": "text", "text": reply.answer}
    for call in reply.message.get("tool_calls", []):
        arguments = parse_json_text(call["function"]["arguments"])
        given = arguments if isinstance(arguments, dict) else {}
        yield {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": given}


def _ending(reply: Reply) -> dict[str, Any]:
    at_string = reply.stop_string if reply.finish_reason == "stop" else None
    reason = "stop_sequence" if at_string else _STOP_REASONS[reply.finish_reason]
    return {"stop_reason": reason, "stop_sequence": at_string}


def _usage(reply: Reply) -> dict[str, int]:
    return {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens}
