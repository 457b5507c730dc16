"""`tool_choice` and `response_format`, and episodes that the policy spoils."""

import asyncio

import pytest

from megarl.errors import MegarlError
from tests.agents.harness import ids, played, sampled, say, staged, trained, user
from tests.support.runs import read_lines

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": NUMBERS}} for name in ("add", "cut")]
WORDS = ids("no", "<eos>")


def call(arguments):
    return ids("<tool_call>", f'{{"name":"add", "arguments":{arguments}}}', "</tool_call>", "<eos>")


@pytest.mark.parametrize("stream", [False, True])
def test_a_missed_tool_choice_is_answered_again_from_an_opening_that_is_not_trained(chat_model, stream):
    rest = ids('", "arguments":{"a":2}}', "</tool_call>", "<eos>")

    async def agent(client):
        choice = {"type": "function", "function": {"name": "cut"}}
        options = {"model": "any", "messages": [user("hi")], "tools": TOOLS, "tool_choice": choice}
        reply = await client.chat.completions.create(**options, stream=stream)
        messages = [chunk.choices[0].delta async for chunk in reply] if stream else [reply.choices[0].message]
        assert [each.function.name for message in messages for each in message.tool_calls or []] == ["cut"]
        return 1.0

    sequences, requests = played(chat_model, agent, replies=[call('{"a":1}'), rest])
    assert [s.tokens[s.loss_mask].tolist() for s in sequences] == [call('{"a":1}'), rest]
    assert requests[1][0][-4:] == ids('"cut')
    assert trained(sequences) == sampled(requests)


def test_a_reply_that_is_not_json_is_answered_again_from_a_brace(chat_model):
    async def agent(client):
        assert await say(client, [user("hi")], response_format={"type": "json_object"}) == '{"a":1}'
        return 1.0

    sequences, _ = played(chat_model, agent, replies=[WORDS, rest := ids('"a":1}', "<eos>")])
    assert [s.tokens[s.loss_mask].tolist() for s in sequences] == [WORDS, rest]


async def needs_a_call(client):
    reply = await client.chat.completions.create(model="any", messages=[user("hi")], tools=TOOLS)
    raise KeyError(reply.choices[0].message.tool_calls[0].function.arguments)


async def never_content(client):
    while True:
        await say(client, [user("hi")])


@pytest.mark.parametrize(
    ("agent", "reply", "status", "detail"),
    [
        (needs_a_call, WORDS, "penalised", "had no readable tool call"),
        (needs_a_call, call('{"a":"x"}'), "penalised", "does not fit its schema"),
        (never_content, WORDS, "penalised", "left no room for another"),
        (needs_a_call, call('{"a":1}'), "error", "KeyError"),  # the agent's own bug
    ],
)
def test_only_what_the_policy_spoils_is_penalised_and_every_transcript_is_kept(
    chat_model, tmp_path, agent, reply, status, detail
):
    async def scenario():
        options = {"agent_config": {"penalty": -0.5, "max_turns": 2}, "run": {"dir": str(tmp_path)}}
        async with staged(chat_model, replies=[reply], **options) as stage:
            score = (await stage.respond(agent)).scored.score
            return score, stage.sampler.rollout.policy.training_reward(score)

    score, reward = asyncio.run(scenario())
    assert (score.status, reward) == (status, -0.5 if status == "penalised" else None)
    [kept] = read_lines(next((tmp_path / "failed").iterdir()))
    assert detail in kept["detail"]
    assert [message["role"] for message in kept["messages"]] == ["user", "assistant"]


def test_neither_a_penalty_nor_a_failure_score_hides_an_agent_that_always_fails(chat_model):
    async def scenario():
        reward = {"failure_score": 0.0, "max_failures_in_a_row": 2}
        options = {"agent_config": {"penalty": -1.0}, "reward": reward, "rollout": {"group_size": 2}}
        async with staged(chat_model, replies=[WORDS], **options) as stage:
            for _ in range(4):
                await stage.respond(needs_a_call)

    with pytest.raises(MegarlError, match="episodes in a row failed"):
        asyncio.run(scenario())
