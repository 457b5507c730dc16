import asyncio
import contextlib
import inspect
from collections import Counter

import pytest

from megarl.data.files import Prompt
from megarl.inference import client
from megarl.records import BatchLayout, Draw
from megarl.rollout.packing import GroupSizes, plan_step
from megarl.rollout.worker import Worker
from tests.rollout.harness import MemoryStore, make_job, make_worker, scripted_server, until

DRAW, PROMPT, STORE = Draw(0, 0, 0), Prompt(0, "12=", {}, "3"), MemoryStore()


@contextlib.asynccontextmanager
async def working(folder, *overrides):
    """Gives a worker and its server, which has version 0."""
    worker = make_worker(make_job(folder, *overrides), STORE)
    async with scripted_server() as server:
        await worker.start()
        try:
            await worker.set_servers([await server.start()])
            server.version = 0
            await worker.resume(0)
            yield worker, server
        finally:
            await worker.close()


def test_a_prompt_becomes_a_group_with_advantages_and_then_a_batch(tmp_path):
    async def scenario():
        async with working(tmp_path) as (worker, _):
            entry = await worker.collect(DRAW, PROMPT, None)
            layout = BatchLayout(1, ((0,), ()), max_tokens=100)
            [plans] = plan_step([GroupSizes(entry.lengths, entry.loss_tokens, 3)], layout)
            stages = await worker.pack({0: entry.payload}, plans, layout, version=2)
            return entry, await STORE.get(entry.payload), [await STORE.get(stage) for stage in stages]

    entry, group, stages = asyncio.run(scenario())
    assert (entry.lengths, entry.loss_tokens, entry.truncated) == ([8] * 3, [6] * 3, 3)
    assert entry.rewards == [t.reward for t in group.trajectories]
    advantages = [t.advantage for t in group.trajectories]
    assert sum(advantages) == pytest.approx(0, abs=1e-6)
    assert advantages[entry.rewards.index(max(entry.rewards))] > 0
    first, second = (stage.updates[0].microbatches[0] for stage in stages)
    assert (first.routes.shape, second.routes.shape) == ((24, 1, 2), (24, 0, 2))
    assert set(first.staleness[first.loss_mask]) == {2}


def test_a_partial_rollout_goes_on_under_new_weights_and_from_a_checkpoint(tmp_path):
    async def scenario():
        async with working(tmp_path) as (worker, server):
            server.stalls = True
            collecting = asyncio.create_task(worker.collect(DRAW, PROMPT, None))
            await until(lambda: server.stalled == 3)
            await worker.drain()
            await worker.save({tmp_path / "saved": (await worker.unfinished())[DRAW]})
            server.stalls, server.version = False, 1
            await worker.resume(1)
            entries = [await collecting]
            counts = await worker.counts()
            entries.append(await worker.collect(DRAW, PROMPT, tmp_path / "saved"))
            assert await worker.unfinished() == {}
            return [(entry, await STORE.get(entry.payload)) for entry in entries], counts

    results, counts = asyncio.run(scenario())
    for entry, group in results:
        assert entry.oldest_version == 0
        assert [t.versions[3:].tolist() for t in group.trajectories] == [[0, 0, 1, 1, 1, 1]] * 3
    continued, restored = ([t.tokens.tolist() for t in group.trajectories] for _, group in results)
    assert continued == restored
    assert (counts.generated_tokens, counts.reprefill_tokens, counts.request_retries) == (18, 12, 0)


def test_each_drop_has_its_reason_and_each_failure_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "FIRST_BACKOFF_SECONDS", 0)
    code = __file__.replace("test_worker", "user_code")
    settings = f"reward.function={code}:picky_reward", f"filter.function={code}:not_number_five"
    prompts = {
        "too long": Prompt(1, "1" * 300, {}, "3"),
        "reward failed": Prompt(2, "1=", {}, "broken"),
        "equal rewards": Prompt(3, "1=", {}, "easy"),
        "filtered": Prompt(5, "1=", {}, "3"),
    }

    async def scenario():
        async with working(tmp_path, *settings, "filter.equal_rewards=true") as (worker, server):
            server.statuses = [500] * 2  # for a group's batch, and then one of its requests alone
            drops = [await worker.collect(DRAW, prompt, None) for prompt in prompts.values()]
            counts, notices = await worker.counts(), await worker.notices()
            server.statuses = [400] * 4  # for the group's batch, and then each request alone
            return [*drops, await worker.collect(DRAW, PROMPT, None)], counts, notices

    drops, counts, notices = asyncio.run(scenario())
    assert [drop.reason for drop in drops] == [*prompts, "rejected"]
    assert (drops[2].reward, drops[3].detail) == (1.0, "it is number five")
    assert (counts.scored_responses, counts.reward_failures) == (9, Counter(error=3))
    assert counts.request_retries == 3 + 1
    assert ["cannot score this" in notice for notice in notices] == [True]


def test_a_remote_worker_forwards_every_method():
    from megarl.rollout.actors import RemoteWorker

    public = {name for name, _ in inspect.getmembers(Worker, inspect.isfunction) if name[0] != "_"}
    assert public == {name for name in vars(RemoteWorker) if name[0] != "_"}
