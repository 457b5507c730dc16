"""Tool calls: reading them from a reply, and showing them to the chat template again."""

import functools
import json
import logging
import re
import secrets
from collections.abc import Hashable
from typing import Any

from megarl.agents.gateway.protocol import Reasoning, Reply
from megarl.cpu.sglang import hide_native_packages
from megarl.data.chat_template import EXAMPLE_ARGUMENTS, EXAMPLE_TOOL
from megarl.data.messages import Message, parse_json_text
from megarl.data.tokenizer import Tokenizer
from megarl.errors import MegarlError
from megarl.models.serving import ReplyFormat


def parser_names() -> list[str]:
    """The names of SGLang's tool-call parsers."""
    from sglang.srt.function_call.parser_names import TOOL_CALL_PARSER_NAMES

    return list(TOOL_CALL_PARSER_NAMES)


class ToolParser:
    """Finds the tool calls in a reply.

    It uses SGLang's parsers, so that a model is read in training as it will be when it is served.
    """

    def __init__(
        self, name: str | None, tokenizer: Tokenizer, device: str, replies: ReplyFormat | None = None
    ) -> None:
        self.replies = replies or ReplyFormat()
        self._given, self._tokenizer, self._device = name, tokenizer.pretrained, device
        self._template = tokenizer.template

    @functools.cached_property
    def name(self) -> str:
        """The parser's name: `agent.tool_parser`, or else the one that fits the chat template.

        A fine-tuned model may not keep its family's format, and SGLang's guess, which goes by keywords, takes
        DeepSeek-V3 for V3.1. So a parser that can read a call as the template writes it comes first. This is
        done on first use, since it imports most of SGLang.
        """
        if self._given:
            return self._given
        if self._device == "cpu":
            hide_native_packages()
        from sglang.srt.parser.template_detection import detect_reasoning_pattern, detect_tool_call_parser

        template = self._tokenizer.get_chat_template(tools=[{}]) if self._tokenizer.chat_template else ""
        forced, toggle = detect_reasoning_pattern(template)
        guess = self.replies.tool_parser or detect_tool_call_parser(template, self._tokenizer, toggle, forced)
        guess = guess or ("hermes" if "<tool_call>" in template else None)
        example = self._template.example_call()
        candidates = filter(None, [guess, "hermes", *parser_names()]) if example else ()
        found = next((name for name in candidates if self._reads_example(name, example)), guess)
        if found is None:
            raise MegarlError(
                "the agent offers tools, and the chat template does not show how this model calls them. "
                f"Set agent.tool_parser to one of {', '.join(parser_names())}"
            )
        return str(found)

    def message(self, text: str, tools: list[dict[str, Any]]) -> Message:
        """Turn sampled text into an assistant message. If no call can be read, all of it is the content."""
        return self._parse(self.name, text, tools)

    def reasoning(self, content: str) -> Reasoning:
        """The part of a reply's content that comes before its answer. The prompt may have opened it."""
        opening, closing = map(re.escape, self.replies.reasoning)
        closing += f"(?:{re.escape(self.replies.answer_opening)})?"
        found = re.match(rf"(\s*{opening}|)(.*?)({closing}\s*)", content, re.DOTALL)
        return Reasoning(*found.groups()) if found else Reasoning()

    def for_template(self, reply: Reply, text: str) -> Message:
        """The message that the chat template should get when an agent sends this reply back.

        That is its sampled `text`, since the template would write a call's JSON anew, and the result would no
        longer match the sampled tokens. But a template that keeps reasoning apart refuses such text.
        """
        if field := self.replies.thought_field:
            answer = (
                reply.answer.rpartition(self.replies.header_end)[2]
                if self.replies.header_end
                else reply.answer
            )
            return reply.message | {field: reply.reasoning.thought, "content": answer}
        return {"role": "assistant", "content": text}

    def _reads_example(self, name: str, example: str) -> bool:
        logger = logging.getLogger("sglang")
        level = logger.level
        logger.setLevel(logging.CRITICAL)  # A parser that does not fit logs errors, which are expected here.
        try:
            calls = self._parse(name, example, [EXAMPLE_TOOL]).get("tool_calls", [])
        except Exception:  # Some parsers cannot be made without their own model's tokenizer.
            return False
        finally:
            logger.setLevel(level)
        read = [(call["function"]["name"], parse_json_text(call["function"]["arguments"])) for call in calls]
        return read == [(EXAMPLE_TOOL["function"]["name"], EXAMPLE_ARGUMENTS)]

    def _parse(self, name: str, text: str, tools: list[dict[str, Any]]) -> Message:
        from sglang.srt.entrypoints.openai.protocol import Function, Tool
        from sglang.srt.function_call.function_call_parser import FunctionCallParser

        known = [
            Tool(
                function=Function(
                    name=tool["function"]["name"], parameters=tool["function"].get("parameters")
                )
            )
            for tool in tools
        ]
        parser = FunctionCallParser(known, name, self._tokenizer)
        opening, closing = self.replies.reasoning
        thought, end, answer = text.rpartition(closing)  # A call inside the reasoning does not count.
        try:
            content, found = parser.parse_non_stream(answer.partition(opening)[0] + self.replies.call_end)
        except Exception:  # parsers raise all kinds of error on what a policy writes
            content, found = text, []
        calls = [
            {
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.parameters},
            }
            for call in found
        ]
        if not calls:
            return {"role": "assistant", "content": text}
        return {"role": "assistant", "content": thought + end + content or None, "tool_calls": calls}


def fingerprint(message: Message) -> Hashable:
    """A key that is equal for a reply and for the unedited copy of it that an agent sends back."""
    calls = [
        (
            call["id"],
            call["function"]["name"],
            json.dumps(parse_json_text(call["function"]["arguments"]), sort_keys=True),
        )
        for call in message.get("tool_calls", [])
    ]
    return message["role"], (message["content"] or "").strip(), *calls
