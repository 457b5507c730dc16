import asyncio
import contextlib
from dataclasses import replace

import pytest

from megarl.errors import MegarlError
from megarl.records import BatchLayout
from megarl.rollout.controller import Controller
from megarl.rollout.worker import Worker
from tests.rollout.harness import MemoryStore, make_job, make_worker, scripted_server, until
from tests.support.runs import read_lines

LAYOUT, STORE = BatchLayout(data_ranks=2, stage_layers=((0,),), max_tokens=1000), MemoryStore()
USER_CODE = __file__.replace("test_controller", "user_code")


@contextlib.asynccontextmanager
async def controlling(folder, *overrides):
    """Gives a started controller, and its one server, which has no weights yet."""
    job = make_job(folder, *overrides)
    workers = [make_worker(job, STORE) for _ in range(job.config.rollout.workers)]
    async with scripted_server() as server:
        controller = Controller(job.config, workers, {"server-0": server})
        await controller.start()
        try:
            await controller.started()
            yield controller, server
        finally:
            await controller.close()


async def sync(controller, server, version):
    """Returns the servers that were due."""
    due = await controller.pause(version)
    if due:
        server.version = version
    await controller.resume(version, due, {})
    return due


async def trained_prompts(controller, dump):
    await controller.make_batch(LAYOUT, dump)
    await until(dump.exists)
    lines = read_lines(dump)
    dump.unlink()
    return [line["prompt_id"] for line in lines][::3]


def test_an_epoch_trains_or_drops_each_prompt_once_and_every_rank_gets_its_share(tmp_path):
    settings = "run.steps=3", "rollout.workers=2", f"filter.function={USER_CODE}:not_number_five"

    async def scenario():
        async with controlling(tmp_path, *settings) as (controller, server):
            reports = []
            for version in range(3):
                await sync(controller, server, version)
                await controller.wait_for_batch()
                reports.append(await controller.make_batch(LAYOUT, tmp_path / f"{version}.jsonl"))
                parts = [await STORE.get(*await controller.batch(rank, 0)) for rank in range(2)]
                assert [len(part.updates[0].microbatches[0].lengths) for part in parts] == [6, 6]
            return reports

    reports = asyncio.run(scenario())
    lines = [line for version in range(3) for line in read_lines(tmp_path / f"{version}.jsonl")]
    assert sorted(line["prompt_id"] for line in lines[::3] if not line["epoch"]) == [*range(5), *range(6, 12)]
    [drop] = [drop for report in reports for drop in report.dropped if not drop.epoch]
    assert (drop.prompt_id, drop.reason, drop.detail) == (5, "filtered", "it is number five")
    assert [(report.on_policy, report.epochs_done) for report in reports] == [(True, 0), (True, 0), (True, 1)]
    for report in reports:  # the counts are of that step alone, and of both workers
        assert report.metrics["rollout/generated_tokens"] == (4 + len(report.dropped)) * 3 * 6


def test_generation_runs_ahead_by_the_staleness_bound_and_no_further(tmp_path):
    async def scenario():
        async with controlling(tmp_path, "run.steps=9", "rollout.max_staleness=1") as (controller, server):
            await sync(controller, server, 0)
            await until(lambda: controller.collector.summary.endswith(" 8 ready"))
            assert len(server.requests) == 8 * 3
            first = await controller.make_batch(LAYOUT, None)
            await sync(controller, server, 1)
            return first, await controller.make_batch(LAYOUT, None)

    reports = asyncio.run(scenario())
    assert [(r.on_policy, r.metrics["rollout/staleness_max"]) for r in reports] == [(True, 0), (False, 1)]


@pytest.fixture
def packed_versions(monkeypatch):
    """The version of each batch that a worker has finished packing."""
    versions, pack = [], Worker.pack

    async def recording(self, groups, plans, layout, version):
        batches = await pack(self, groups, plans, layout, version)
        versions.append(version)
        return batches

    monkeypatch.setattr(Worker, "pack", recording)
    return versions


def test_the_next_batch_is_packed_while_this_one_trains_and_a_checkpoint_still_has_it(
    tmp_path, packed_versions
):
    layout = replace(LAYOUT, share_prefixes=True, max_tokens=44)  # six sequences have 48 positions

    async def second_step(controller, server):
        await sync(controller, server, 1)
        await controller.make_batch(layout, None)
        return [(await STORE.get(*await controller.batch(rank, 0))).updates[0] for rank in range(2)]

    async def scenario():
        settings = "run.steps=2", "rollout.max_staleness=1"
        async with controlling(tmp_path, *settings) as (controller, server):
            await sync(controller, server, 0)
            await controller.make_batch(layout, None)
            first = await controller.batch(0, 0)
            await asyncio.wait_for(until(lambda: packed_versions == [0, 0, 1, 1]), 20)
            assert await controller.batch(0, 0) == first
            await controller.save(tmp_path)
            unbroken = await second_step(controller, server)
            assert packed_versions == [0, 0, 1, 1]
        async with controlling(tmp_path, *settings) as (controller, server):
            await controller.restore(tmp_path, keep_samples=True)
            resumed = await second_step(controller, server)
            assert not server.requests
        return unbroken, resumed

    for unbroken, resumed in zip(*asyncio.run(scenario()), strict=True):
        [ours], [theirs] = unbroken.microbatches, resumed.microbatches
        assert ours.tokens.tolist() == theirs.tokens.tolist()
        assert set(ours.staleness[ours.loss_mask]) == {1}


def test_a_failure_to_pack_ahead_is_raised_and_takes_no_prompt(tmp_path, monkeypatch):
    async def broken(*_):
        raise MegarlError("the object store is full")

    async def scenario():
        async with controlling(tmp_path) as (controller, server):
            await sync(controller, server, 0)
            await controller.make_batch(LAYOUT, None)
            monkeypatch.setattr(Worker, "pack", broken)
            await sync(controller, server, 1)
            with pytest.raises(MegarlError, match="the object store is full"):
                await controller.make_batch(LAYOUT, None)
            return await controller.schedule()

    assert asyncio.run(scenario())["step"] == 1


def test_a_restarted_server_is_reported_once_and_serves_only_after_a_sync(tmp_path):
    async def scenario():
        async with controlling(tmp_path) as (controller, server):
            server.stalls = True
            await sync(controller, server, 0)
            await until(lambda: server.stalled == 12)
            assert not (await controller.status()).needs_weights
            await server.stop()
            await until(lambda: server.starts == 2)
            server.stalls = False
            first, second = await controller.status(), await controller.status()
            assert (first.notices, second.notices) == (["restarting server-0, which was killed"], [])
            assert second.needs_weights
            assert len(server.requests) == 12
            assert [due.incarnation for due in await sync(controller, server, 0)] == [2]
            report = await controller.make_batch(LAYOUT, None)
            assert report.metrics["rollout/retries"] == 12
            assert await sync(controller, server, 0) == []

    asyncio.run(scenario())


def test_a_rewards_failure_reaches_the_console_by_the_status(tmp_path):
    async def scenario():
        settings = f"reward.function={USER_CODE}:picky_reward", "reward.failure_score=0"
        (data := tmp_path / "own.jsonl").write_text('{"prompt": "1=", "label": "broken"}')
        async with controlling(tmp_path, *settings, f"data.train={data}") as (controller, server):
            await sync(controller, server, 0)
            return await controller.make_batch(LAYOUT, None), await controller.status()

    report, status = asyncio.run(scenario())
    assert report.metrics["rollout/reward_error"] == 1
    assert "cannot score this" in status.notices[0]


def test_a_restored_controller_trains_the_saved_groups_without_generating_them(tmp_path):
    async def scenario():
        async with controlling(tmp_path, "rollout.max_staleness=1") as (controller, server):
            await sync(controller, server, 0)
            await until(lambda: controller.collector.summary.endswith(" 8 ready"))
            await controller.make_batch(LAYOUT, None)
            await sync(controller, server, 1)
            await controller.save(tmp_path)
            unbroken = await trained_prompts(controller, tmp_path / "a.jsonl")
        async with controlling(tmp_path, "rollout.max_staleness=1") as (controller, server):
            await controller.restore(tmp_path, keep_samples=True)
            await sync(controller, server, 1)
            assert await trained_prompts(controller, tmp_path / "b.jsonl") == unbroken
            assert not server.requests

    asyncio.run(scenario())


def test_an_evaluation_is_in_row_order_whichever_worker_ran_a_row(tmp_path):
    async def scenario():
        settings = "rollout.workers=2", f"data.eval={tmp_path / 'train.jsonl'}"
        async with controlling(tmp_path, *settings) as (controller, server):
            await sync(controller, server, 0)
            return await controller.evaluate(tmp_path / "eval.jsonl")

    assert asyncio.run(scenario()).metrics["eval/prompts"] == 12
    assert [line["prompt_id"] for line in read_lines(tmp_path / "eval.jsonl")] == list(range(12))


def test_an_error_in_the_background_is_raised_by_the_status(tmp_path):
    async def scenario():
        async with controlling(tmp_path, "rollout.servers.max_restarts=0") as (controller, server):
            await server.stop()
            await until(lambda: controller.collector.error)
            await controller.status()

    with pytest.raises(MegarlError, match=r"after 0 restarts .* server-0 was killed"):
        asyncio.run(scenario())


def test_saved_groups_are_trained_with_the_present_reward(tmp_path):
    (tmp_path / "reward.py").write_text(f"def score(response): return float(open('{tmp_path}/pay').read())")
    settings = "rollout.max_staleness=1", f"reward.function={tmp_path}/reward.py:score"

    async def scenario():
        (tmp_path / "pay").write_text("1")
        async with controlling(tmp_path, *settings) as (controller, server):
            await sync(controller, server, 0)
            await until(lambda: controller.collector.summary.endswith(" 8 ready"))
            await controller.save(tmp_path)
            await controller.make_batch(LAYOUT, tmp_path / "a.jsonl")
        (tmp_path / "pay").write_text("100")
        async with controlling(tmp_path, *settings) as (controller, server):
            await controller.restore(tmp_path, keep_samples=True)
            await sync(controller, server, 0)
            await until(lambda: controller.collector.summary.endswith(" 8 ready"))
            await controller.make_batch(LAYOUT, tmp_path / "b.jsonl")
            assert not server.requests

    asyncio.run(scenario())
    before = read_lines(tmp_path / "a.jsonl")
    assert read_lines(tmp_path / "b.jsonl") == [line | {"reward": 100.0} for line in before]
    assert {line["reward"] for line in before} == {1.0}


def test_a_retired_prompt_is_reported_once_and_counted_in_each_epoch(tmp_path):
    async def scenario():
        async with controlling(tmp_path, "run.steps=10", "filter.retire_above=-1") as (controller, server):
            reports = []
            for version in range(10):
                await sync(controller, server, version)
                reports.append(await controller.make_batch(LAYOUT, None))
            return reports

    reports = asyncio.run(scenario())
    retired = [drop.prompt_id for report in reports for drop in report.dropped]
    assert len(retired) == len(set(retired)) >= 4
    assert sum(report.metrics["rollout/dropped"] for report in reports) > len(retired)
