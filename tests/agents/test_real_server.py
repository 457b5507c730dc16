"""OpenAI's own client, through the gateway, against a real server."""

import asyncio
import itertools

import numpy as np
import pytest
import torch
from aiohttp import web

from megarl.inference import client as client_module
from tests.agents.harness import played, sampled, say, staged, trained, user
from tests.end_to_end import oracle
from tests.support.servers import post, proxy

pytestmark = pytest.mark.engines


def assert_faithful(model, sequences):
    """transformers, given the stored routes, finds the stored logprobs."""
    reference = oracle.load(model)
    for s in sequences:
        with torch.no_grad(), oracle.routed(reference, s.routes.tolist()):
            expected, _ = oracle.logprobs_of(reference, s.tokens.tolist(), 0.7)
        assert np.abs(s.logprobs[1:] - expected.numpy())[s.loss_mask[1:]].max(initial=0) < 1e-4


def talk(texts, between=lambda: None, **options):
    async def agent(client):
        messages = []
        for _ in range(3):
            messages.append(user("go"))
            texts.append(await say(client, messages, **{"max_tokens": 20} | options))
            between()
        return 1.0

    return agent


def test_fifty_interleaved_episodes_with_forks_train_just_what_each_sampled(chat_model, moe_server):
    def agent(number):
        async def run(client):
            options = {"stream": number % 2 == 1, "max_tokens": 5}
            await say(client, messages := [user(f"{number:02}")], **options)
            branches = [[*messages, user("x")] for _ in range(2)]
            await asyncio.gather(*(say(client, branch, **options) for branch in branches))
            await say(client, [*branches[0], user("y")], **options)
            return 1.0

        return run

    async def scenario():
        async with staged(chat_model, servers=[moe_server]) as stage:
            episodes = await asyncio.gather(*(stage.play(agent(n), seed=n) for n in range(50)))
            return episodes, stage.client.sampled

    episodes, requests = asyncio.run(scenario())
    names = [tuple(sequences[0].tokens[:4]) for sequences in episodes]
    assert len(set(names)) == 50
    assert len(list(itertools.groupby(given[:4] for given, _ in requests))) > 100
    for name, sequences in zip(names, episodes, strict=True):
        assert len(sequences) >= 2
        assert trained(sequences) == sampled([each for each in requests if tuple(each[0][:4]) == name])
    assert_faithful(chat_model, [s for sequences in episodes for s in sequences])


@pytest.fixture(scope="module")
def undisturbed(chat_model, moe_server):
    [sequence], _ = played(chat_model, talk(texts := []), servers=[moe_server])
    assert sequence.loss_mask.sum() > 30
    return texts, sequence.tokens.tolist()


@pytest.mark.parametrize("stream", [False, True])
def test_weight_updates_in_mid_turn_are_invisible(chat_model, moe_server, undisturbed, stream):
    async def scenario():
        async with staged(chat_model, servers=[moe_server]) as stage:
            running = asyncio.create_task(stage.play(talk(texts, stream=stream)))
            for version in itertools.count(1):
                if (await asyncio.wait([running], timeout=0.02))[0]:
                    return running.result()
                await stage.client.pause()
                post(moe_server, "update_weight_version", new_version=str(version))
                stage.client.balancer.resume(version)

    texts = []
    [sequence] = asyncio.run(scenario())
    assert (texts, sequence.tokens.tolist()) == undisturbed
    assert (np.diff(sequence.versions) * sequence.loss_mask[1:] * sequence.loss_mask[:-1]).any()
    assert_faithful(chat_model, [sequence])


def test_an_episode_stays_on_its_server_until_that_fails(chat_model, moe_server, undisturbed, monkeypatch):
    monkeypatch.setattr(client_module, "FIRST_BACKOFF_SECONDS", 0)
    texts = []

    async def fail_on_the_third_turn(_):
        return web.Response(status=500) if len(texts) == 2 else None

    async def scenario():
        async with (
            proxy(moe_server, fail_on_the_third_turn, "a") as (a, at_a),
            proxy(moe_server, name="b") as (b, at_b),
            staged(chat_model, servers=[a, b]) as stage,
        ):

            def tempt():
                stage.client.balancer._version = len(texts)
                stage.client.balancer._caches.sort(key=lambda cache: cache.server != b)

            return await stage.play(talk(texts, tempt)), len(at_a), len(at_b)

    [sequence], *requests = asyncio.run(scenario())
    assert requests == [3, 1]
    assert (texts, sequence.tokens.tolist()) == undisturbed
    assert_faithful(chat_model, [sequence])


def test_a_client_that_leaves_in_mid_stream_loses_nothing(chat_model, moe_server, undisturbed):
    async def agent(client):
        options = {"model": "any", "messages": [user("go")], "max_tokens": 20, "stream": True}
        await (await client.chat.completions.create(**options)).close()
        return 1.0

    [sequence], requests = played(chat_model, agent, servers=[moe_server])
    assert len(requests) > 1
    assert trained([sequence]) == sampled(requests)
    assert sequence.text == undisturbed[0][0]
