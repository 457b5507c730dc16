"""Applying a model's chat template, and finding out what it does with each kind of message.

A template is a program, and what it cannot print it usually leaves out without an error. So it is tested by
rendering messages that hold a marker, and looking for the marker in the result.
"""

import contextlib
import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from megarl.data.deepseek_prompts import encoder_for
from megarl.data.messages import Message, ToolSchema, UnusableMessage, parse_json_text

_MARKER = "Zq7marker"
_NUMBERED_MARKER = re.compile(rf"{_MARKER}(\d+)x(\d+)x")
# How the best-known templates begin a turn, for prompts that were templated for another model.
_TURN_OPENERS = ("<|im_start|>", "<|start_header_id|>", "<\uff5cUser\uff5c>", "[INST]", "<start_of_turn>")
_SHORTEST_SIGN = 4  # characters; a shorter part of a template occurs in ordinary prompts

EXAMPLE_TOOL: ToolSchema = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Look a word up.",
        "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "Which."}}},
    },
}
EXAMPLE_ARGUMENTS = {"word": "tide"}
_QUESTION: Message = {"role": "user", "content": _MARKER}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    # Mistral's template accepts only ids of nine characters.
    "tool_calls": [{"id": "call00001", "function": {"name": "look_up", "arguments": EXAMPLE_ARGUMENTS}}],
}


class _CallStyle(NamedTuple):
    """The form in which a template needs a message with tool calls."""

    text_arguments: bool  # JSON text, as DeepSeek's need; most others need an object
    no_content: str | None  # what stands for empty content; DeepSeek's show calls only if it is None


_CALL_STYLES = (_CallStyle(False, ""), _CallStyle(True, None), _CallStyle(False, None), _CallStyle(True, ""))


class ChatTemplate:
    """The chat template of a transformers tokenizer, with the config's further `arguments` for it."""

    def __init__(self, pretrained: Any, arguments: dict[str, Any], model_type: object = None) -> None:
        self._pretrained, self._arguments = pretrained, arguments
        self._render = pretrained.apply_chat_template if pretrained.chat_template else None
        self._render = self._render or encoder_for(model_type, pretrained)
        self.exists = self._render is not None

    def render(
        self, messages: list[Message], tools: Sequence[ToolSchema] = (), *, answered: bool = False
    ) -> str:
        """The prompt for normalised messages. Raises `UnusableMessage` if the template fails or drops one.

        If they are `answered`, the last is the assistant's, and no further turn is opened.
        """
        options = {"add_generation_prompt": False} if answered else {}
        if any("tool_calls" in message for message in messages):
            messages = [_in_style(message, self._call_style) for message in messages]
        text = self._apply(messages, tools, **options)
        marked = self._apply([_marked(each, n) for n, each in enumerate(messages)], tools, **options)
        shown = {(int(number), int(part)) for number, part in _NUMBERED_MARKER.findall(marked)}
        for number, message in enumerate(messages):
            # Some templates show only the calls of a message that has both, as their model was trained.
            if calls := message.get("tool_calls"):
                lost, what = any((number, n + 1) not in shown for n in range(len(calls))), "a tool call of "
            else:
                lost, what = bool(message["content"].strip()) and (number, 0) not in shown, ""
            if lost:
                which = f"{what}message {number + 1}, whose role is {message['role']!r:.40}"
                raise UnusableMessage(f"the chat template leaves out {which}")
        return text

    @functools.cached_property
    def shows_tools(self) -> bool:
        """Whether offering a tool changes the prompt."""
        return self._try([_QUESTION], [EXAMPLE_TOOL]) != self._try([_QUESTION])

    def is_applied_in(self, text: str) -> bool:
        """Whether the text seems to have been through a chat template already."""
        return any(sign in text for sign in self._signs)

    def example_call(self) -> str:
        """How the model would call `EXAMPLE_TOOL` with `EXAMPLE_ARGUMENTS`, by its template's account."""
        text = self._written_call(self._call_style).removeprefix(self._frame[1])
        end = self._pretrained.eos_token
        return text.rstrip().removesuffix(end) if end else text

    @functools.cached_property
    def _frame(self) -> tuple[str, str]:
        """What the template writes before and after a single user message."""
        before, _, after = self._try([_QUESTION]).rpartition(_MARKER)
        return before, after

    @functools.cached_property
    def _signs(self) -> list[str]:
        """Texts that a template writes and a user does not. Prompts do speak of `<think>`."""
        before, after = self._frame
        tokens = [token for token in self._pretrained.get_added_vocab() if token in before + after]
        signs = [before.strip(), after.strip(), *tokens, *_TURN_OPENERS]
        return [sign for sign in signs if len(sign.strip()) >= _SHORTEST_SIGN and not sign.endswith("think>")]

    @functools.cached_property
    def _call_style(self) -> _CallStyle:
        """The first style in which a call's arguments come out neither as Python's repr nor quoted twice."""
        for style in _CALL_STYLES:
            text = self._written_call(style)
            if "tide" in text and "{'word'" not in text and '\\"tide' not in text:
                return style
        return _CALL_STYLES[0]  # The template shows no calls, which `render` reports.

    def _written_call(self, style: _CallStyle) -> str:
        text = self._try([_QUESTION, _in_style(_CALL, style)], [EXAMPLE_TOOL], add_generation_prompt=False)
        return text.rpartition(_MARKER)[2]

    def _try(self, messages: list[Message], tools: Sequence[ToolSchema] = (), **options: Any) -> str:
        """Render one of our own test conversations. It gives "" if the template does not accept that."""
        with contextlib.suppress(UnusableMessage):
            return self._apply(messages, tools, **options)
        return ""

    def _apply(self, messages: list[Message], tools: Sequence[ToolSchema], **options: Any) -> str:
        options = {"add_generation_prompt": True, **self._arguments, **options, "tokenize": False}
        if tools:
            options["tools"] = tools
        try:
            text = str((self._render or self._pretrained.apply_chat_template)(messages, **options))
            text.encode()  # fails on a lone surrogate, which the JSON of a call's arguments can hold
        except Exception as error:
            raise UnusableMessage(f"the chat template refuses the messages: {error!s:.500}") from error
        return text


def _in_style(message: Message, style: _CallStyle) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        if not style.text_arguments:
            arguments = parse_json_text(arguments)
        elif not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"type": "function", "function": call["function"] | {"arguments": arguments}})
    return message | {"content": message["content"] or style.no_content, "tool_calls": calls}


def _marked(message: Message, number: int) -> Message:
    """The message with a marker in each of its calls, or else after its content.

    It goes after the content, because templates cut the reasoning from the start of an earlier reply.
    """
    if "tool_calls" not in message:
        return message | {"content": f"{message['content']}{_MARKER}{number}x0x"}
    calls = []
    for part, call in enumerate(message["tool_calls"], 1):
        marker, function = f"{_MARKER}{number}x{part}x", call["function"]
        # The arguments are marked as well as the name, since some templates name a call by its id alone.
        arguments = (
            json.dumps({"word": marker}) if isinstance(function["arguments"], str) else {"word": marker}
        )
        calls.append(call | {"function": {"name": function["name"] + marker, "arguments": arguments}})
    return message | {"tool_calls": calls}
