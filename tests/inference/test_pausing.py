"""Weight syncs under running requests, and a cache too small for them, on a real server."""

import asyncio
import dataclasses
import threading

import numpy as np
import pytest
import torch
from transformers import DynamicCache

from megarl.config.rollout import RolloutConfig
from megarl.inference.admin import AdminClient
from megarl.inference.balancer import ServerAffinity, Session
from megarl.inference.client import InferenceClient
from megarl.inference.generation import Generation, RouteFormat, SamplingParams
from tests.end_to_end import oracle
from tests.support.servers import running_server

pytestmark = pytest.mark.engines

ROUTES = RouteFormat(layers=2, moe_layers=(0, 1), experts=8, top_k=2)
SAMPLING = SamplingParams(100, 1.0, frozenset(), ROUTES)
CACHE = 700


@pytest.fixture(scope="module")
def models(moe_model, tmp_path_factory):
    """The folders of two sets of weights: those of the even policy versions, and of the odd ones."""
    other = oracle.load(moe_model)
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in other.parameters():
            weight.mul_(1 + 0.2 * torch.randn_like(weight))
    other.save_pretrained(folder := tmp_path_factory.mktemp("odd"))
    return moe_model, folder


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="module", params=[False, True], ids=["overlapped", "in turn"])
def admin(request, moe_model, logs):
    args = {"json_model_override_args": {"eos_token_id": []}, "max_total_tokens": CACHE}
    args |= {"disable_overlap_schedule": request.param, "schedule_conservativeness": 0.01}  # it overbooks
    with running_server(moe_model, logs, routes=True, args=args) as (_, endpoint):
        assert (endpoint.capacity.tokens, endpoint.capacity.overlaps) == (CACHE, not request.param)
        yield AdminClient(endpoint, 60)


def sync(admin, models, version, mode):
    admin.pause_generation(mode)
    admin.update_weights_from_disk(models[version % 2])
    if mode == "abort":
        admin.flush_cache()
    admin.update_weight_version(version)
    admin.continue_generation()


def through_syncs(admin, models, mode, work, seconds=0.1):
    """Run `work(client)` while the weights change again and again. Returns the client's counts."""

    async def scenario():
        client, version = InferenceClient(RolloutConfig(), mode), 0
        sync(admin, models, 0, "abort")
        client.balancer.set_servers([admin.endpoint])
        client.balancer.resume(0)
        running = asyncio.ensure_future(work(client))
        while not (await asyncio.wait([running], timeout=seconds))[0]:
            await client.pause()
            await asyncio.to_thread(sync, admin, models, version := version + 1, mode)
            client.balancer.resume(version)
        running.result()
        await client.close()
        return client.counts

    return asyncio.run(scenario())


@torch.no_grad()
def assert_sampled_with_one_cache(models, generation):
    """Each token's logprob is that of its version's weights, on the cache that earlier versions left."""
    loaded, cache, inputs = [oracle.load(each) for each in models], DynamicCache(), generation.prompt
    for token, logprob, version in zip(
        generation.tokens, generation.logprobs, generation.versions, strict=True
    ):
        logits = loaded[version % 2](torch.tensor([inputs]), past_key_values=cache).logits[0, -1]
        assert logits.log_softmax(0)[token].item() == pytest.approx(logprob, abs=1e-4)
        inputs = [token]


def test_in_place_responses_span_syncs_on_their_own_cache_with_exact_versions(admin, models):
    prompt = list(range(3, 43))
    early, late = Generation(prompt, 1), Generation(prompt, 2)

    async def work(client):
        session = Session()
        for until in (30, 60, 100):  # in stretches
            await client.complete(early, dataclasses.replace(SAMPLING, max_new_tokens=until), session)
            if until == 60:  # its prompt is in the cache, from older weights
                beside = asyncio.create_task(client.complete(late, SAMPLING, Session()))
        await beside

    counts = through_syncs(admin, models, "in_place", work, seconds=0.03)
    assert late.versions[0] > early.versions[0]
    assert (counts.prefill_tokens, counts.reprefill_tokens) == (2 * len(prompt), 0)
    for generation in (early, late):
        assert len(set(generation.versions)) > 1
        assert_sampled_with_one_cache(models, generation)


def test_a_groups_prompt_is_prefilled_once(admin, models):
    async def work(client):
        affinity, short = ServerAffinity(responses=6), dataclasses.replace(SAMPLING, max_new_tokens=3)
        group = [Generation(list(range(3, 53)), seed) for seed in range(6)]
        await asyncio.gather(*(client.complete(each, short, Session(affinity)) for each in group))

    # Each response computes the prompt's last token itself, for its logits.
    assert through_syncs(admin, models, "abort", work, seconds=60).prefill_tokens == 50 + 5


def test_a_small_cache_retracts_nothing_and_so_loses_no_token_at_a_sync(admin, models, logs):
    groups = [[Generation([5 + g] * 20, seed) for seed in range(4)] for g in range(6)]  # 3.6 caches

    async def work(client):
        sessions = [(each, ServerAffinity((g,), 4)) for g, group in enumerate(groups) for each in group]
        await asyncio.gather(*(client.complete(each, SAMPLING, Session(at)) for each, at in sessions))

    counts = through_syncs(admin, models, "abort", work, seconds=0.5)
    assert counts.retractions == 0
    assert counts.generated_tokens > 2 * CACHE
    assert max(each.versions[-1] for group in groups for each in group) > 0
    assert "Retract" not in (logs / "server-0.log").read_text()


def test_a_pause_does_not_wait_for_replies_to_be_decoded_and_a_checkpoint_does(admin, models, monkeypatch):
    may_decode, decode = threading.Event(), RouteFormat.decode
    monkeypatch.setattr(RouteFormat, "decode", lambda *args: may_decode.wait(60) and decode(*args))

    async def scenario():
        client, generation = InferenceClient(RolloutConfig()), Generation([5, 6], 0)
        sync(admin, models, 0, "abort")
        client.balancer.set_servers([admin.endpoint])
        client.balancer.resume(0)
        running = asyncio.create_task(client.complete(generation, SAMPLING, Session()))
        await asyncio.sleep(0.3)
        await asyncio.wait_for(client.pause(), 30)
        draining = asyncio.create_task(client.drain())
        assert not (await asyncio.wait([draining], timeout=0.1))[0]
        may_decode.set()
        await draining
        assert len(np.concatenate(generation.routes)) == 1 + len(generation.tokens) > 1
        running.cancel()
        await client.close()

    asyncio.run(scenario())
