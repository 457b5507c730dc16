"""What is trained, for replies that the tests choose."""

import asyncio
import json
import threading

import numpy as np
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megarl.algorithms.advantages import with_advantages
from megarl.config.learner import AlgorithmConfig
from megarl.data.files import Prompt
from megarl.errors import MegarlError
from megarl.inference.balancer import ServerAffinity
from megarl.inference.client import Rejected
from tests.agents.harness import TOKENS, ids, played, sampled, say, staged, trained, user

OPENING = ids("<bos>", "<user>", "hi", "<eos>", "\n", "<assistant>")
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]


def conversation(turns, **options):
    async def agent(client):
        messages = []
        for _ in range(turns):
            messages.append(user("hi"))
            await say(client, messages, **options)
        return 1.0

    return agent


def test_later_turns_hold_the_sampled_split_and_routes_come_from_the_first_request_to_see_them(chat_model):
    reply = ids("a", "bc", "Ã", "©", "<eos>")  # the tokenizer's own split is ab, c
    [sequence], _ = played(chat_model, conversation(3), replies=[reply])
    between = ids("\n", "<user>", "hi", "<eos>", "\n", "<assistant>")
    assert sequence.tokens.tolist() == OPENING + reply + (between + reply) * 2
    assert sequence.loss_mask.tolist() == ([False] * 7 + [True] * 5) * 3
    assert sequence.logprobs == pytest.approx(-sequence.tokens / 100 * sequence.loss_mask)
    assert sequence.routes[:, 0, 0].tolist() == [0] * 11 + [1] * 12 + [2] * 12
    assert sequence.routes[:, 0, 1].tolist() == [4 + row % 4 for row in range(35)]
    assert sequence.text.startswith("abcé")


def test_a_reply_that_was_cut_off_is_closed_by_a_token_that_is_not_trained(chat_model):
    [sequence], _ = played(chat_model, conversation(2, max_tokens=2), replies=[ids("a", "bc", "d")])
    assert sequence.tokens[7:11].tolist() == ids("a", "bc", "<eos>", "\n")
    assert sequence.loss_mask[7:11].tolist() == [True, True, False, False]
    assert sequence.truncated


def test_a_template_that_drops_reasoning_makes_forks(chat_model):
    options = {"replies": [ids("why.so", "<eos>")], "data": {"chat_template_args": {"brief": True}}}
    sequences, requests = played(chat_model, conversation(3), **options)
    assert [s.branch for s in sequences] == [0, 1, 2]
    assert trained(sequences) == sampled(requests)
    assert requests[1][0][:10] == OPENING + ids("so", "<eos>")


def test_retries_and_parallel_calls_are_forks_whose_shared_turn_is_trained_once(chat_model):
    async def agent(client):
        await say(client, messages := [user("hi")])
        await asyncio.gather(*(say(client, [*messages, user(text)]) for text in "xxy"))
        return 1.0

    replies = [ids("a", "b", "<eos>"), ids("cd", "<eos>"), ids("c", "d", "<eos>"), ids("<eos>")]
    sequences, requests = played(chat_model, agent, replies=replies)
    assert len(sequences) == 3
    assert trained(sequences) == sampled(requests)
    assert all(len(s.routes) == len(s.tokens) - 1 for s in sequences)


def test_tool_calls_are_parsed_and_their_sampled_ids_come_back_with_masked_results(chat_model):
    calls = [
        ids("<tool_call>", f'{{"arguments":{{"at":{n}}},  "name":"look"}}', "</tool_call>") for n in "12"
    ]
    reply = [*ids("so"), *calls[0], *calls[1], *ids("<eos>")]

    async def agent(client):
        options = {"model": "any", "messages": [user("hi")], "tools": TOOLS}
        choice = (await client.chat.completions.create(**options)).choices[0]
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "so")
        options["messages"].append(choice.message)
        for n, call in enumerate(choice.message.tool_calls, 1):
            assert (call.function.name, json.loads(call.function.arguments)) == ("look", {"at": n})
            options["messages"].append({"role": "tool", "tool_call_id": call.id, "content": "z"})
        chunks = [
            chunk.choices[0] async for chunk in await client.chat.completions.create(**options, stream=True)
        ]
        assert [call.index for chunk in chunks for call in chunk.delta.tool_calls or []] == [0, 1]
        assert "".join(chunk.delta.content or "" for chunk in chunks) == "so"
        assert chunks[-1].finish_reason == "tool_calls"
        return 1.0

    [sequence], requests = played(chat_model, agent, replies=[reply])
    results = ids("\n", *["<tool>", "z", "<eos>", "\n"] * 2, "<assistant>")
    assert requests[1][0] == requests[0][0] + reply + results
    assert trained([sequence]) == sampled(requests)


def test_a_call_that_cannot_be_read_is_text(chat_model):
    async def agent(client):
        assert await say(client, [user("hi")], tools=TOOLS) == "<tool_call>{no</tool_call>"
        return 1.0

    played(chat_model, agent, replies=[ids("<tool_call>", "{no", "</tool_call>", "<eos>")])


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_before_it_and_the_tokens_after_it(chat_model, stream):
    async def agent(client):
        assert await say(client, [user("hi")], stream, stop=["zz", "7a"]) == "0123456"
        return 1.0

    [sequence], _ = played(chat_model, agent, replies=[ids("01234567", "ab", "more", "<eos>")])
    assert sequence.tokens.tolist() == OPENING + ids("01234567", "ab")
    assert (len(sequence.routes), sequence.truncated) == (len(sequence.tokens) - 1, False)


def test_any_replies_in_any_tree_of_requests_are_trained_once_where_they_were_sampled(chat_model):
    tokens = st.sampled_from(
        [*ids("a", "b", "ab", "ba", "Ã", "©", "<user>", "<pad>", "<eos>"), len(TOKENS) + 1]
    )
    steps = st.tuples(st.integers(0, 9), st.lists(tokens, min_size=3, max_size=3), st.booleans())

    @settings(max_examples=30)
    @given(st.lists(steps, min_size=1, max_size=6))
    def check(plan):
        async def agent(client):
            known = [[]]
            for parent, _, stream in plan:
                known.append([*known[-1 - parent % len(known)], user("a")])
                await say(client, known[-1], stream, max_tokens=3)
            return 1.0

        [eos] = ids("<eos>")
        replies = [[*reply, eos][: [*reply, eos].index(eos) + 1] for _, reply, _ in plan]
        sequences, requests = played(chat_model, agent, replies=replies)
        assert trained(sequences) == sampled(requests)
        assert all(np.array_equal(s.routes[:, 0, 1], 4 + np.arange(len(s.tokens) - 1) % 4) for s in sequences)

    check()


def test_an_episode_of_three_sequences_counts_once_in_its_group(chat_model):
    plans = iter([(3, 1.0), (1, 0.0)])

    async def agent(client):
        retries, reward = next(plans)
        for _ in range(retries):
            await say(client, [user("hi")])
        return reward

    async def scenario():
        async with staged(chat_model, replies=[ids("a", "<eos>")]) as stage:
            prompt = Prompt(0, "hi", {"agent": agent})
            return await stage.sampler.finish(
                prompt, 0, stage.sampler.begin(prompt, [0, 1]), ServerAffinity()
            )

    group = with_advantages(asyncio.run(scenario()), AlgorithmConfig(advantage="dr_grpo"), 100)
    assert sorted(t.advantage for t in group.trajectories) == [-0.5, 0.5, 0.5, 0.5]


def test_a_turn_that_is_refused_leaves_no_node_and_a_broken_server_ends_the_run(chat_model):
    async def refuse():
        raise Rejected("too long")

    async def break_down():
        raise MegarlError("no server is left")

    async def agent(client):
        with pytest.raises(openai.APIStatusError):
            await say(client, [user("no")])
        await say(client, [user("hi")])
        return 1.0

    [sequence], _ = played(chat_model, agent, replies=[refuse, ids("a", "<eos>")])
    assert sequence.tokens.tolist() == OPENING + ids("a", "<eos>")
    with pytest.raises(MegarlError, match="no server is left"):
        played(chat_model, agent, replies=[break_down, ids("a", "<eos>")])


def test_a_live_episode_outlasts_an_evaluation_and_another_that_fails(chat_model):
    begun, over = threading.Event(), threading.Event()

    async def patient(client):
        await say(client, messages := [user("hi")])
        begun.set()
        await asyncio.to_thread(over.wait)
        await say(client, [*messages, user("hi")])
        return 1.0

    async def failing(client):
        await say(client, [user("hi")])
        raise ValueError("oops")

    async def scenario():
        async with staged(chat_model, replies=[ids("a", "b", "<eos>")]) as stage:
            live = asyncio.create_task(stage.play(patient))
            await asyncio.to_thread(begun.wait)
            failed, _ = await stage.respond(failing, seed=1)
            [trial] = await stage.sampler.evaluate({0: Prompt(0, "hi", {"agent": conversation(2)})})
            assert len(stage.sampler.rollout.store) == 1
            over.set()
            return await live, failed.score, trial.responses[0]

    [sequence], score, attempt = asyncio.run(scenario())
    assert sequence.loss_mask.sum() == 6
    assert (score.value, score.status) == (None, "error")
    assert "raised ValueError: oops" in score.detail
    assert [message["content"] for message in attempt.transcript["messages"]] == ["hi", "ab"] * 2


def test_the_beginning_of_a_stop_string_is_not_taken_for_that_of_a_special_token(chat_model):
    agent = conversation(2, stop="<end")
    _, requests = played(chat_model, agent, replies=[ids("a", "<", "end", "<eos>")])
    assert requests[1][0][:10] == OPENING + ids("a", "<eos>", "\n")


@pytest.mark.parametrize(("after", "calls"), [("</think>", 0), ("", 0), ("</think>CALL", 1)])
def test_a_call_that_is_only_thought_of_is_text(chat_model, after, calls):
    call = '<tool_call>{"name":"look","arguments":{}}</tool_call>'

    async def agent(client):
        reply = await client.chat.completions.create(model="any", messages=[user("hi")], tools=TOOLS)
        assert len(reply.choices[0].message.tool_calls or []) == calls
        assert reply.choices[0].message.content == f"<think>{call}{after.removesuffix('CALL')}"
        return 1.0

    reply = ids(f"<think>{call}{after.replace('CALL', call)}", "<eos>")
    played(chat_model, agent, replies=[reply], rollout={"max_new_tokens": 200})


def test_the_last_reply_is_the_last_one_asked_for(chat_model):
    asked, answered = threading.Event(), threading.Event()

    async def slow():
        asked.set()
        await asyncio.to_thread(answered.wait)
        return ids("old", "<eos>")

    async def agent(client):
        given_up = asyncio.create_task(say(client, [user("hi")]))
        await asyncio.to_thread(asked.wait)
        await say(client, [user("hi")])
        answered.set()
        await given_up
        return 1.0

    async def scenario():
        async with staged(chat_model, replies=[slow, ids("new", "<eos>")]) as stage:
            return await stage.respond(agent)

    attempt, sequences = asyncio.run(scenario())
    assert (attempt.transcript["messages"][-1]["content"], len(sequences)) == ("new", 2)
