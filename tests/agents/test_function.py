"""Agents that are functions: how their endings become scores."""

import asyncio
import sys
import time

import pytest

from megarl.errors import MegarlError
from tests.agents.harness import ids, say, staged, user

REPLIES = [ids("ok", "<eos>")]


def blocking(client, model, row):
    client.chat.completions.create(model=model, temperature=0.1, top_p=0.5, messages=[user("hi")])


def test_a_blocking_agent_has_a_thread_and_one_that_returns_nothing_is_scored_by_the_reward(chat_model):
    async def scenario():
        function = {"function": f"{__name__}:blocking"}
        reward = {"function": "megarl.examples.tiny:reward", "processes": 1}
        async with staged(chat_model, replies=REPLIES, agent_config=function, reward=reward) as stage:
            scored, _ = await stage.respond(label="oh")
            return scored.score.value, " ".join(stage.sampler.take_notices())

    value, notices = asyncio.run(scenario())
    assert value == 0.5
    assert "'top_p', which the gateway ignores" in notices
    assert "rollout.temperature is what is used" in notices


def test_agents_that_hang_or_never_ask_fail_and_a_streak_of_them_ends_the_run(chat_model):
    async def hang(client):
        await asyncio.Event().wait()

    async def idle(client):
        return 1.0

    async def scenario():
        options = {"agent_config": {"timeout": 0.2}, "reward": {"max_failures_in_a_row": 2}}
        options["rollout"] = {"group_size": 2}
        async with staged(chat_model, **options) as stage:
            scores = [(await stage.respond(agent)).scored.score for agent in (hang, idle)]
            assert [(score.value, score.status) for score in scores] == [(None, "timeout"), (None, "error")]
            await stage.respond(idle)  # One prompt's group has failed, and that alone does not end the run.
            with pytest.raises(MegarlError, match=r"4 episodes in a row failed .* without any reply"):
                await stage.respond(idle)

    asyncio.run(scenario())


async def endless(client, model, row):
    while True:
        await say(client, [user("hi")])


@pytest.mark.parametrize(("function", "value"), [("tests.rewards.functions:tokens", 3.0), (None, None)])
def test_an_agent_that_runs_out_of_room_is_scored_as_far_as_it_got_and_ends_no_run(
    chat_model, function, value
):
    async def scenario():
        reward = {"function": function, "processes": 1, "max_failures_in_a_row": 1}
        agent = {"function": f"{__name__}:endless", "max_turns": 2}
        async with staged(chat_model, replies=REPLIES, agent_config=agent, reward=reward) as stage:
            return (await stage.respond()).scored

    scored = asyncio.run(scenario())
    assert (scored.score.value, scored.truncated) == (value, True)


async def once(client):
    await say(client, [user("hi")])
    return 1.0


def test_an_exit_in_one_agents_task_does_not_stop_the_others(chat_model):
    async def leave():
        sys.exit(3)

    async def agent(client):
        await asyncio.create_task(leave())

    async def scenario():
        async with staged(chat_model, replies=REPLIES, agent_config={"timeout": 20}) as stage:
            return [(await stage.respond(each)).scored.score.status for each in (agent, once)]

    assert asyncio.run(scenario()) == ["error", "ok"]


def test_time_without_a_server_is_not_the_agents(chat_model, monkeypatch):
    clock = time.monotonic

    async def scenario():
        async with staged(chat_model, replies=REPLIES, agent_config={"timeout": 60}) as stage:
            stage.client.balancer.pause()
            running = asyncio.create_task(stage.play(once))
            while not len(stage.sampler.rollout.store):  # until the episode's time has begun
                await asyncio.sleep(0)
            monkeypatch.setattr(time, "monotonic", lambda: clock() + 100)
            await asyncio.sleep(0.05)  # timers that are now due fire
            stage.client.balancer.resume(1)
            return await running

    [sequence] = asyncio.run(scenario())
    assert (sequence.tokens[sequence.loss_mask].tolist(), sequence.truncated) == (REPLIES[0], False)
