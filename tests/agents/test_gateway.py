"""The gateway's side of OpenAI's API, and its limits."""

import asyncio
import json
import shutil

import httpx
import openai
import pytest

from megarl.agents.gateway.episodes import Episode, EpisodeStore
from megarl.agents.gateway.text import Codec
from megarl.agents.gateway.tools import ToolParser
from megarl.config.data import DataConfig
from megarl.data.tokenizer import Tokenizer
from megarl.errors import MegarlError
from megarl.inference.balancer import Session
from megarl.job.preflight import check_job
from tests.agents.harness import TEMPLATE, ids, played, say, user
from tests.support.runs import write_job

REPLIES = [ids("ok", "<eos>")]
HI = {"messages": [user("hi")]}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
HALF = {"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": '"\\ud800"'}}]}

MISTAKES = [
    ({"messages": [user("hi"), HALF]}, 400, "messages"),
    (b"{not json", 400, None),
    (b"\xff", 400, None),
    (b"[" * 100_000, 400, None),
    (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, None),
    ({}, 400, "messages"),
    ({"messages": []}, 400, "messages"),
    ({"messages": [{"role": "king", "content": "hi"}]}, 400, "messages.0.role"),
    ({"messages": [{"role": "user"}]}, 400, "messages.0"),
    ({"messages": [user([IMAGE])]}, 400, "messages.0.content.0.type"),
    ({"messages": [user("hi"), {"role": "system", "content": "late"}]}, 400, "messages"),
    ({"messages": [user("z" * 300)]}, 400, "messages"),
    ({"messages": [user("z" * 300)], "stream": True}, 400, "messages"),
    (HI | {"n": 2}, 400, "n"),
    (HI | {"max_tokens": 0}, 400, "max_tokens"),
    (HI | {"tool_choice": "required"}, 400, "tool_choice"),
    (HI | {"response_format": {"type": "regex"}}, 400, "response_format.type"),
    (HI | {"tools": [{"type": "function"}]}, 400, "tools.0.function"),
    ({"messages": [user("z" * (1 << 20))]}, 413, None),
]


def test_mistakes_get_a_4xx_in_openais_form_and_the_episode_goes_on(chat_model):
    async def agent(client):
        headers = {"Authorization": f"Bearer {client.api_key}"}
        async with httpx.AsyncClient(base_url=client.base_url, headers=headers, trust_env=False) as http:
            for body, status, param in MISTAKES:
                content = body if isinstance(body, bytes) else json.dumps(body)
                reply = await http.post("chat/completions", content=content)
                error = reply.json()["error"]
                assert (reply.status_code, error["param"]) == (status, param), error
                assert error["type"] == "invalid_request_error"
            for route in ("/generate", "/flush_cache", "/update_weights_from_disk", "/v1/../abort_request"):
                reply = await http.post(client.base_url.join(route), json={})
                assert (reply.status_code, reply.json()["error"]["code"]) == (404, "unknown_url")
        with pytest.raises(openai.AuthenticationError):
            await say(client.with_options(api_key="wrong"), [user("hi")])
        assert client.base_url.host == "127.0.0.1"
        await say(client, [user("hi")])
        return 1.0

    _, requests = played(chat_model, agent, replies=REPLIES, agent_config={"gateway": {"max_request_mb": 1}})
    assert len(requests) == 1


def test_a_request_that_cannot_fit_is_refused_before_it_is_tokenised(chat_model, monkeypatch):
    lengths, encode = [], Codec.encode
    monkeypatch.setattr(
        Codec,
        "encode",
        lambda self, text, **options: lengths.append(len(text)) or encode(self, text, **options),
    )

    async def agent(client):
        await say(client, [user("hi")])
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            await say(client, [user("z" * 500_000)])
        return 1.0

    played(chat_model, agent, replies=REPLIES)
    assert max(lengths) < 100


def test_a_message_that_the_template_drops_gets_a_400(chat_model, tmp_path):
    model = shutil.copytree(chat_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        TEMPLATE.replace("in messages", "in messages if m.role != 'tool'")
    )

    async def agent(client):
        await say(client, messages := [user("hi")])
        with pytest.raises(openai.BadRequestError, match="leaves out message 3"):
            await say(client, [*messages, {"role": "tool", "tool_call_id": "1", "content": "hi"}])
        return 1.0

    assert len(played(model, agent, replies=REPLIES)[1]) == 1


def test_models_usage_and_the_forms_that_content_takes(chat_model):
    async def agent(client):
        assert [model.id async for model in client.models.list()] == [str(chat_model)]
        parts = [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]
        options = {"model": "any", "messages": [{"role": "developer", "content": parts}]}
        whole = await client.chat.completions.create(**options)
        stream = client.chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        )
        *_, last = [chunk async for chunk in await stream]
        assert whole.usage == last.usage
        assert (last.usage.prompt_tokens, last.usage.completion_tokens, last.usage.total_tokens) == (7, 3, 10)
        return 1.0

    _, requests = played(chat_model, agent, replies=REPLIES)
    assert requests[0][0] == ids("<bos>", "<system>", "hi", "<eos>", "\n", "<assistant>")


@pytest.mark.parametrize("limit", [{"max_turns": 2}, {"max_tokens": 25}])
def test_an_episode_has_a_size_cap(chat_model, limit):
    async def agent(client):
        await say(client, [user("hi")])
        await say(client, [user("hi")])
        with pytest.raises(openai.BadRequestError, match=f"agent.{next(iter(limit))}"):
            await say(client, [user("hi")])
        return 1.0

    assert len(played(chat_model, agent, replies=REPLIES, agent_config=limit)[0]) == 2


def test_a_key_expires_and_releasing_one_episode_leaves_the_others():
    store = EpisodeStore(clock=lambda: now)
    now, brief, long = 0, *(Episode(None, 9, 0, Session(), None) for _ in range(2))
    with store.holding(long, 20):
        with store.holding(brief, 10):
            assert store.find(brief.key) is brief
            now = 10
            assert store.find(brief.key) is None
        assert (len(store), store.find(long.key), store.find("")) == (1, long, None)
    assert len(store) == 0


def test_parallel_requests_cannot_pass_the_cap_together(chat_model):
    async def slow():
        await asyncio.sleep(0.05)
        return ids("z" * 100)

    async def agent(client):
        await asyncio.gather(*(say(client, [user("hi")]) for _ in range(3)), return_exceptions=True)
        return 1.0

    sequences, _ = played(chat_model, agent, replies=[slow], agent_config={"max_tokens": 40})
    assert sum(len(sequence.tokens) for sequence in sequences) == 40


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("agent.function=os.path:exists", r"must be a function of \(client, model, row\)"),
        ("agent.function=nowhere:run", "agent.function: .*nowhere"),
        ("agent.function=os:link agent.sandbox.command=[a]", "and not both"),
        ("agent.sandbox.judge=[a]", "agent.sandbox.command is required"),
        ("agent.sandbox.command=[a] reward.function=null", "or agent.sandbox.judge"),
        ("agent.sandbox.command=[a,'{nope}']", "{nope}"),
        ("agent.sandbox.command=[a,'x={label}']", "only ever a whole argument"),
        ("agent.sandbox.command=[a] agent.sandbox.options.cpus=2", "cannot make bubblewrap"),
        ("agent.sandbox.command=[a] agent.sandbox.variables=[NOT_SET]", "NOT_SET is not set"),
        ("agent.sandbox.command=[a] agent.tool_parser=odd", "'odd' is not one of .*hermes"),
        ("agent.sandbox.command=[a] data.system_prompt=Hi", "data.system_prompt would have no effect"),
        ("agent.sandbox.command=[a] algorithm.overlong.tokens=2", "is for single responses"),
    ],
)
def test_what_is_wrong_with_an_agent_is_said_before_the_run(tmp_path, chat_model, overrides, message):
    with pytest.raises(MegarlError, match=message):
        check_job(str(write_job(tmp_path, chat_model)), overrides.split())


@pytest.mark.engines
def test_the_tool_parser_follows_the_chat_template(chat_model):
    tokenizer = Tokenizer(chat_model, 101, DataConfig(train="unused"))
    tokenizer.pretrained.chat_template = "{{ tools }}<tool_call>\n<function=f>\n<parameter=p>"
    tools = [{"function": {"name": "look"}}]
    message = ToolParser(None, tokenizer, "cpu").message(
        "<tool_call>\n<function=look>\n</function>\n</tool_call>", tools
    )
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "look", "arguments": "{}"}]


def deepseek(call):
    """A call between DeepSeek's special tokens."""
    text = f"<|tool_calls_begin|><|tool_call_begin|>{call}<|tool_call_end|><|tool_calls_end|>"
    return text.replace("|", "\uff5c").replace("_", "\u2581")


@pytest.mark.engines
@pytest.mark.parametrize(
    "form",
    [
        deepseek("function<|tool_sep|>NAME\n```json\nARGUMENTS\n```"),
        deepseek("NAME<|tool_sep|>ARGUMENTS"),
        '{"name": "NAME", "parameters": ARGUMENTS}',
    ],
    ids=["DeepSeek-V3", "DeepSeek-V3.1", "Llama 3"],
)
def test_the_tool_parser_is_one_that_reads_what_the_template_writes(chat_model, form):
    call = form.replace("NAME", "{{ c.function.name }}").replace("ARGUMENTS", "{{ c.function.arguments }}")
    tokenizer = Tokenizer(chat_model, 101, DataConfig(train="unused"))
    tokenizer.pretrained.chat_template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content or '' }}{% for c in m.tool_calls or [] %}"
        + call
        + "{% endfor %}<eos>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    reply = form.replace("NAME", "tide").replace("ARGUMENTS", '{"port": "Brest"}')
    message = ToolParser(None, tokenizer, "cpu").message(reply, [{"function": {"name": "tide"}}])
    calls = [call["function"] for call in message.get("tool_calls", [])]
    assert calls == [{"name": "tide", "arguments": '{"port": "Brest"}'}]


@pytest.mark.engines
def test_a_template_that_shows_no_way_to_call_tools_asks_for_a_parser(chat_model):
    tokenizer = Tokenizer(chat_model, 101, DataConfig(train="unused"))
    tokenizer.pretrained.chat_template = "{{ messages }}"
    with pytest.raises(MegarlError, match=r"Set agent\.tool_parser to one of"):
        ToolParser(None, tokenizer, "cpu").message("hi", [{"function": {"name": "look"}}])
