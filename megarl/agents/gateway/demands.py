"""What a request demands of its reply, by `tool_choice` and `response_format`, and what else can spoil one.

Sampling is never constrained, since the learner could not replay that. The policy first answers freely. If
that misses the demand, it answers again from an opening that the gateway writes, which has no loss:

    Q [Let me see.]                          no call, though one was required
    Q <tool_call>{"name": " [open", ...]     a fork; what is in brackets is trained
"""

import jsonschema
from referencing import Registry

from megarl.agents.gateway.protocol import ChatRequest, Reply
from megarl.data.chat_template import EXAMPLE_TOOL, ChatTemplate
from megarl.data.messages import parse_json_text
from megarl.models.serving import ReplyFormat


def is_met(request: ChatRequest, reply: Reply) -> bool:
    names = [call["function"]["name"] for call in reply.message.get("tool_calls", [])]
    if request.must_call is not None:
        return request.must_call in names if request.must_call else bool(names)
    return not request.wants_json or bool(names) or isinstance(parse_json_text(reply.answer), dict)


def opening(request: ChatRequest, prompt: str, template: ChatTemplate, replies: ReplyFormat) -> str:
    """The text with which a reply that meets the demand begins. "" if the template does not show that."""
    if request.must_call is None:
        text = "{"
    else:
        before, name, _ = template.example_call().partition(EXAMPLE_TOOL["function"]["name"])
        text = before + request.must_call if name else ""
    begins, ends = replies.reasoning
    return ends + text if text and prompt.rstrip().endswith(begins) and ends not in text else text


def flaw(request: ChatRequest, reply: Reply) -> str | None:
    """What about a reply could make a sound agent fail, or None."""
    if not is_met(request, reply):
        return "missed its tool_choice or response_format"
    if reply.finish_reason == "length":
        return "was cut off"
    if request.may_call and "tool_calls" not in reply.message:
        return "had no readable tool call"
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in request.tools}
    for function in (call["function"] for call in reply.message.get("tool_calls", [])):
        if function["name"] not in schemas or not _fits(function["arguments"], schemas[function["name"]]):
            return "had a tool call that does not fit its schema"
    return None


def _fits(arguments: str, schema: object) -> bool:
    try:  # with an empty registry, no `$ref` is fetched from elsewhere
        jsonschema.validate(parse_json_text(arguments), schema or {"type": "object"}, registry=Registry())
    except Exception as error:  # any other kind comes of a faulty schema, which is not the policy's doing
        return not isinstance(error, jsonschema.ValidationError)
    return True
