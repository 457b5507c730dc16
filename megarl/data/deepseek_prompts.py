"""Prompts for DeepSeek-V3.2 and V4, which come with an encoder in place of a chat template.

DeepSeek's own encoders do the work. Each function here has the interface of `apply_chat_template`.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

from megarl.data.messages import Message, ToolSchema

_USER, _ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"


def encoder_for(model_type: object, pretrained: Any) -> Callable[..., str] | None:
    """The family's encoder, if it has one and the tokenizer has its markers."""
    encoder = {"deepseek_v32": _v32, "deepseek_v4": _v4}.get(str(model_type))
    return encoder if encoder and {_USER, _ASSISTANT} <= pretrained.get_added_vocab().keys() else None


def _v4(
    messages: list[Message],
    *,
    add_generation_prompt: bool,
    tools: Sequence[ToolSchema] = (),
    thinking: bool = True,
    reasoning_effort: Any = None,
    **unused: Any,
) -> str:
    import deepseek_recipe as recipe

    def converted(message: Message) -> Any:
        if message["role"] != "assistant":
            kinds = {"system": recipe.SystemMessage, "user": recipe.UserMessage, "tool": recipe.ToolMessage}
            return kinds[message["role"]](message["content"])
        reply = _reply(message)
        calls = [recipe.ToolCall(call["id"], **call["function"]) for call in reply["tool_calls"]]
        return recipe.AssistantMessage(reply["content"], reply["reasoning_content"], calls or None)

    functions = (tool.get("function", tool) for tool in tools)
    conversation = recipe.Conversation(
        list(map(converted, messages)),
        thinking_mode=thinking,
        tools=[
            recipe.ToolDefinition(x["name"], x.get("description"), x.get("parameters")) for x in functions
        ],
        reasoning_effort=reasoning_effort,
    )
    text: str = recipe.DeepseekV4Encoding().render_conversation(conversation).prompt
    if add_generation_prompt:
        return text
    # The encoder always opens a further turn, and so drops the reasoning of the last reply too.
    before, _, reply = text.rpartition(_ASSISTANT)[0].rpartition(_ASSISTANT)
    if thinking and reply.startswith("</think>"):
        reply = f"<think>{_reply(messages[-1])['reasoning_content']}{reply}"
    return before + _ASSISTANT + reply


def _v32(
    messages: list[Message], *, tools: Sequence[ToolSchema] = (), thinking: bool = True, **_: Any
) -> str:
    from megarl.cpu.sglang.absent import hide_native_packages

    hide_native_packages()
    from sglang.srt.entrypoints.openai.encoding_dsv32 import encode_messages

    messages = [_reply(each) if each["role"] == "assistant" else each for each in messages]
    if tools:
        system = messages.pop(0) if messages[0]["role"] == "system" else {"role": "system", "content": ""}
        messages.insert(0, system | {"tools": [{"function": x.get("function", x)} for x in tools]})
    return str(encode_messages(messages, thinking_mode="thinking" if thinking else "chat"))


def _reply(message: Message) -> Message:
    """An assistant's message with its reasoning apart from its content, and its calls' arguments as JSON."""
    thought, _, content = (message["content"] or "").rpartition("</think>")
    calls = []
    for call in message.get("tool_calls", []):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append({"id": call.get("id", ""), "function": {"name": name, "arguments": text}})
    reasoning = message.get("reasoning_content") or thought.removeprefix("<think>")
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": calls}
