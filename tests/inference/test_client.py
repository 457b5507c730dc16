"""The client against a real server, and against a proxy that injects faults in front of it."""

import asyncio
import contextlib
import dataclasses

import numpy as np
import pytest
import torch
from aiohttp import web

from megarl.config.rollout import RolloutConfig
from megarl.errors import MegarlError
from megarl.inference import client as client_module
from megarl.inference.balancer import ServerAffinity, Session
from megarl.inference.batching import LONGEST_BATCHED
from megarl.inference.client import InferenceClient, Rejected
from megarl.inference.generation import Generation, RouteFormat, SamplingParams
from tests.end_to_end import oracle
from tests.support.servers import post, proxy, requests_in

pytestmark = pytest.mark.engines

SHORT = SamplingParams(4, 0.7, frozenset(), RouteFormat(layers=2, moe_layers=(0, 1), experts=8, top_k=2))


@pytest.fixture
def server(moe_server):
    post(moe_server, "update_weight_version", new_version="0")
    return moe_server


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(client_module, "FIRST_BACKOFF_SECONDS", 0)


@contextlib.asynccontextmanager
async def client_of(servers, **config):
    client = InferenceClient(RolloutConfig(**config))
    client.balancer.set_servers(servers)
    client.balancer.resume(0)
    try:
        yield client
    finally:
        await client.close()


async def fail(_):
    return web.Response(status=500, text="out of order")


def test_a_response_that_is_cut_off_again_and_again_is_the_one_that_was_not(server, moe_model):
    sampling = dataclasses.replace(SHORT, max_new_tokens=150)

    async def scenario():
        unbroken, broken, version = Generation([5, 6, 7], 1), Generation([5, 6, 7], 1), 0
        async with client_of([server]) as client:
            await client.complete(unbroken, sampling, Session())
            running = asyncio.create_task(client.complete(broken, sampling, Session()))
            while not (await asyncio.wait([running], timeout=0.03))[0]:
                await client.pause()
                version += 1
                post(server, "update_weight_version", new_version=str(version))
                client.balancer.resume(version)
            running.result()
        return unbroken.trajectory("", 0), broken.trajectory("", 0)

    unbroken, broken = asyncio.run(scenario())
    assert len(set(broken.versions[3:])) > 1
    assert (np.diff(broken.versions) >= 0).all()
    assert np.array_equal(broken.tokens, unbroken.tokens)
    assert np.array_equal(np.sort(broken.routes), np.sort(unbroken.routes))
    with torch.no_grad():
        expected, _ = oracle.logprobs_of(oracle.load(moe_model), broken.tokens.tolist(), 0.7)
    assert np.abs(broken.logprobs[3:] - expected[2:].numpy()).max() < 1e-4


def test_groups_are_spread_by_load_and_each_stays_on_one_server(server):
    async def scenario():
        async with (
            proxy(server, name="a") as (a, at_a),
            proxy(server, name="b") as (b, at_b),
            client_of([a, b]) as client,
        ):
            lanes = {token: ServerAffinity() for token in (5, 6, 7, 8)}
            requests = [
                (Generation([token], seed), affinity)
                for token, affinity in lanes.items()
                for seed in range(3)
            ]
            await asyncio.gather(
                *(client.complete(generation, SHORT, Session(affinity)) for generation, affinity in requests)
            )
        return [sorted(body["input_ids"][0] for body in seen) for seen in (at_a, at_b)]

    assert asyncio.run(scenario()) == [[5, 5, 5, 7, 7, 7], [6, 6, 6, 8, 8, 8]]


def test_short_requests_share_a_call_and_get_what_they_would_alone(server, monkeypatch):
    calls, send = [], InferenceClient._post
    monkeypatch.setattr(InferenceClient, "_post", lambda *given: calls.append(given[-1]) or send(*given))
    long = dataclasses.replace(SHORT, max_new_tokens=LONGEST_BATCHED + 1)
    together, alone = ([Generation([5] * (n + 1), n) for n in range(5)] for _ in range(2))

    async def scenario():
        async with client_of([server]) as client:
            pairs = zip(together, [SHORT, SHORT, SHORT, long, long], strict=True)
            await asyncio.gather(*(client.complete(*pair, Session()) for pair in pairs))
            assert sorted(len(requests_in(body)) for body in calls) == [1, 1, 3]
            for generation in alone:
                await client.complete(generation, SHORT, Session())

    asyncio.run(scenario())
    for ours, expected in zip(together, alone, strict=True):
        assert ours.tokens[:4] == expected.tokens
        assert ours.logprobs[:4] == pytest.approx(expected.logprobs, abs=1e-5)
        assert np.array_equal(np.sort(ours.routes[0][: len(ours.prompt) + 3]), np.sort(expected.routes[0]))


def test_a_request_that_is_refused_or_cancelled_leaves_the_rest_of_its_batch_whole(server):
    generations = [Generation([5], seed) for seed in range(3)]
    samplings = SHORT, SHORT, dataclasses.replace(SHORT, top_k=0)

    async def scenario():
        async def cancel_the_first(_):
            tasks[0].cancel()

        async with proxy(server, cancel_the_first) as (watched, _), client_of([watched]) as client:
            pairs = zip(generations, samplings, strict=True)
            tasks = [asyncio.create_task(client.complete(*pair, Session())) for pair in pairs]
            return await asyncio.gather(*tasks, return_exceptions=True)

    assert list(map(type, asyncio.run(scenario()))) == [asyncio.CancelledError, type(None), Rejected]
    assert [len(generation.tokens) for generation in generations] == [0, 4, 0]


async def never_answer(_):
    await asyncio.Event().wait()


@pytest.mark.parametrize("fault", [fail, never_answer])
def test_a_request_that_fails_or_hangs_moves_to_another_server(server, fault):
    async def scenario():
        generation = Generation([5], 0)
        async with (
            proxy(server, fault) as (bad, seen),
            client_of([bad, server], request_timeout=2.0) as client,
        ):
            await client.complete(generation, SHORT, Session())
        assert seen
        assert len(generation.tokens) == 4

    asyncio.run(scenario())


async def strip_flag(body):
    del body["return_routed_experts"]


async def ask_too_much(body):
    body["sampling_params"]["max_new_tokens"] = 10**6


@pytest.mark.parametrize(
    ("fault", "error", "message", "requests"),
    [
        (fail, MegarlError, "failed 3 times in a row .* last on proxy: HTTP 500: out of order", 3),
        (strip_flag, MegarlError, "return_routed_experts", 1),
        (ask_too_much, Rejected, "HTTP 400", 1),
    ],
)
def test_a_request_that_cannot_succeed_says_why(server, fault, error, message, requests):
    async def scenario():
        async with proxy(server, fault) as (bad, seen), client_of([bad], retries=2) as client:
            with pytest.raises(error, match=message):
                await client.complete(Generation([5], 0), SHORT, Session())
        return len(seen)

    assert asyncio.run(scenario()) == requests


def test_a_hold_does_not_wait_for_a_silent_server_that_has_been_taken_away(server):
    async def scenario():
        generation = Generation([5], 0)
        async with proxy(server, never_answer) as (silent, seen), client_of([silent]) as client:
            running = asyncio.create_task(client.complete(generation, SHORT, Session()))
            while not seen:
                await asyncio.sleep(0.01)
            client.balancer.set_servers([server])
            await asyncio.wait_for(client.pause(), 120)
            client.balancer.resume(0)
            await running
        assert len(generation.tokens) == 4

    asyncio.run(scenario())
