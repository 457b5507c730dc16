"""What is wrong or doubtful in one row's prompt and label."""

import re
from collections.abc import Iterator
from typing import Any

from megarl.data import escapes
from megarl.data.messages import MEDIA_KEYS, ROLES, Message, UnusableMessage, normalise, role_of, tool_schemas

type Doubt = tuple[str, str]  # its kind, and the warning


def text_messages(content: str | list[Message], row: dict[str, Any]) -> list[Message]:
    """The row's prompt as normalised messages. Raises `UnusableMessage` if it needs more than text."""
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else normalise(content)
    for key in row.keys() & MEDIA_KEYS:
        placeholder = f"<{key.removesuffix('s')}>"  # as in the data sets of verl and LLaVA
        if row[key] and any(placeholder in message["content"] for message in messages):
            raise UnusableMessage(f"the prompt has a place for its {key!r}, but the model takes only text")
    return messages


def prompt_doubts(messages: list[Message], row: dict[str, Any], tools_key: str | None) -> Iterator[Doubt]:
    """Yield what in a row may not reach the model as it is meant."""
    roles = {message["role"] for message in messages}
    if "user" not in roles and (odd := roles.difference(ROLES)):  # Many templates print any role.
        yield "roles", f"no message has the role 'user', and one has {min(odd)!r:.40}"
    for message in messages:
        for commands in (escapes.CERTAIN, escapes.LIKELY_IN_PROMPT):
            if problem := escapes.lost_backslash(message["content"], commands):
                yield "backslash in a prompt", f"the prompt {problem}"
    for key in row.keys() & MEDIA_KEYS:
        if row[key] and not isinstance(row[key], str):  # A text may well name a container's image.
            yield "media", f"the model takes only text, and is not shown the column {key!r}"
    if tools_key in row and tool_schemas(row[tools_key]) is None:
        problem = f"{tools_key!r} does not hold tool schemas, so the model is not shown it"
        yield "tools", f"{problem}; data.tools_key=null says that this is meant"


def label_problem(label: Any) -> str | None:
    """Why no answer could equal this label, or None if one could."""
    return _lost_backslash(label, escapes.CERTAIN)


def label_doubts(label: Any) -> Iterator[Doubt]:
    """Yield what is doubtful in a label."""
    if problem := _lost_backslash(label, escapes.LIKELY_IN_LABEL):
        yield "backslash in a label", problem


def _lost_backslash(label: Any, commands: re.Pattern[str]) -> str | None:
    for text in label if isinstance(label, list) else [label]:
        if isinstance(text, str) and (problem := escapes.lost_backslash(text, commands)):
            return f"the label {problem}"
    return None


def messages_problem(content: object) -> str | None:
    """Why this is not a chat that the model can continue, or None if it is one."""
    if content is None or content == [] or isinstance(content, str):
        return "is empty or missing"
    if not isinstance(content, list) or not all(map(_is_message, content)):
        return "must be text, or a list of messages that each have a role and content"
    if ends_with_answer(content):
        return "ends with the assistant's own message, which would give the answer away; see data.answered"
    return None


def ends_with_answer(messages: list[Any]) -> bool:
    return bool(messages) and _is_message(messages[-1]) and role_of(messages[-1]) == "assistant"


def _is_message(message: object) -> bool:
    return (
        type(message) is dict
        and type(message.get("role")) is str
        and (isinstance(message.get("content"), str | list) or bool(message.get("tool_calls")))
    )
