"""Each family's tool calls and reasoning are read as its chat format writes them."""

import json

import pytest

from megarl.agents.gateway.protocol import Reply
from megarl.agents.gateway.tools import ToolParser
from megarl.config.data import DataConfig
from megarl.data.tokenizer import Tokenizer
from megarl.models import read_architecture
from tests.support.models import FAMILIES

WORD = {"type": "object", "properties": {"word": {"type": "string"}}}


@pytest.mark.engines
@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.reply])
def test_a_call_is_read_and_one_inside_the_reasoning_is_not(model, family):
    replies, text = read_architecture(model(family)).replies, FAMILIES[family].reply
    parser = ToolParser(None, Tokenizer(model(family), 200, DataConfig(train="unused")), "cpu", replies)
    tools = [{"function": {"name": "look_up", "parameters": WORD}}]
    message = parser.message(text, tools)
    [call] = (each["function"] for each in message["tool_calls"])
    assert (call["name"], json.loads(call["arguments"])) == ("look_up", {"word": "tide"})
    assert parser.reasoning(message["content"]).thought == "hm"
    opening, closing = replies.reasoning
    assert "tool_calls" not in parser.message(opening + text.partition(closing)[2] + closing, tools)


def test_gpt_oss_gets_its_reasoning_back_in_a_field_as_its_template_demands(model):
    folder = model("gpt_oss")
    tokenizer = Tokenizer(folder, 200, DataConfig(train="unused"))
    parser = ToolParser(None, tokenizer, "cpu", read_architecture(folder).replies)
    text = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>2"
    reply = Reply({"role": "assistant", "content": text}, "stop", 1, 1, parser.reasoning(text))
    assert reply.answer == "2"
    assert parser.for_template(reply, text) == {"role": "assistant", "thinking": "hm", "content": "2"}
