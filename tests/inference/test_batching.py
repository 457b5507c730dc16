import asyncio

import pytest

from megarl.config.rollout import RolloutConfig
from megarl.inference import batching
from megarl.inference.balancer import Session
from megarl.inference.client import InferenceClient
from megarl.inference.generation import Generation, SamplingParams
from tests.rollout.harness import scripted_server, until


def body(prompt_tokens, **fields):
    return {"input_ids": [5] * prompt_tokens, "sampling_params": {"max_new_tokens": 4}, **fields}


def test_a_batch_has_one_cache_equal_fields_like_lengths_and_a_bounded_size():
    sent = []

    async def send(_, body):
        ids = body["input_ids"]
        sent.append(list(map(len, ids)) if isinstance(ids[0], list) else len(ids))
        return sent[-1]

    async def scenario():
        batcher = batching.RequestBatcher(send, KeyError)
        requests = [("a", body(3000 + n)) for n in range(4)]
        requests += [("b", body(1)), ("a", body(2, extra_key="1")), ("a", body(5000))]
        requests.append(("b", body(3, sampling_params={"max_new_tokens": 1})))
        return await asyncio.gather(*(batcher.request(*request) for request in requests))

    assert asyncio.run(scenario()) == [3000, 3001, 3002, 3003, 1, 2, 5000, 3]
    assert sent == [5000, [3000, 3001], [3002, 3003], 1, 2, 3]


def test_a_batch_that_nobody_waits_for_is_given_up():
    async def scenario():
        started, ended = asyncio.Event(), asyncio.Event()

        async def send(*_):
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                ended.set()

        batcher = batching.RequestBatcher(send, KeyError)
        first, second = (asyncio.create_task(batcher.request("a", body(1))) for _ in range(2))
        await started.wait()
        first.cancel()
        await asyncio.sleep(0.01)
        assert not ended.is_set()
        second.cancel()
        await asyncio.wait_for(ended.wait(), 10)

    asyncio.run(scenario())


@pytest.mark.parametrize("mode", ["abort", "in_place"])
def test_no_request_reaches_a_server_after_a_pause_that_found_it_gathering(mode, monkeypatch):
    monkeypatch.setattr(batching, "_GATHER_SECONDS", 0.2)

    async def scenario():
        async with scripted_server() as server:
            client = InferenceClient(RolloutConfig(), mode)
            client.balancer.set_servers([await server.start()])
            client.balancer.resume(0)
            server.version, sampling = 0, SamplingParams(4, 1.0, frozenset())
            running = asyncio.create_task(client.complete(Generation([5], 0), sampling, Session()))
            await until(client.generating_seconds)
            await client.pause()
            assert server.requests[0]["input_ids"] == [5]
            await running
            await client.close()

    asyncio.run(scenario())
