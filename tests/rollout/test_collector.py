"""The ledger, the buffer and the collector together, with workers that finish when the test says so."""

import asyncio
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from megarl.config.rollout import FilterConfig, RolloutConfig
from megarl.data.order import epoch_order
from megarl.errors import MegarlError
from megarl.records import DropReason
from megarl.rollout.buffer import Entry, OldestFirst
from megarl.rollout.collector import Collector
from megarl.rollout.staleness import Drop, StalenessSchedule
from megarl.storage.tree import read_tree, write_tree

STEPS = 12


def count_fates(ledger):
    state = ledger.state()
    return Counter(state["names"][code] for code in state["fates"].flat[: state["drawn"]])


class NewestFirst(OldestFirst):
    """A user's buffer that does its best to break the staleness bound."""

    def __iter__(self):
        return reversed(list(super().__iter__()))


class ScriptedWorker:
    """A group's whole payload is the version of its oldest token."""

    def __init__(self):
        self.pending, self.oldest, self.version = {}, {}, None

    async def collect(self, draw, prompt, saved):
        if saved:
            self.oldest[draw] = read_tree(saved)
        self.pending[draw] = asyncio.get_running_loop().create_future()
        return await self.pending[draw]

    async def pause(self):
        pass

    drain = pause

    async def resume(self, version):
        self.version = version

    async def unfinished(self):
        return dict(self.oldest)

    async def save(self, samples):
        for path, oldest in samples.items():
            write_tree(path, oldest)


class Run(RuleBasedStateMachine):
    @initialize(
        size=st.integers(1, 3),
        staleness=st.integers(0, 3),
        rows=st.integers(1, 9),
        buffer=st.sampled_from([OldestFirst, NewestFirst]),
        retire_above=st.sampled_from([None, 0.5]),
    )
    def start(self, size, staleness, rows, buffer, retire_above):
        self.loop, self.folder = asyncio.new_event_loop(), tempfile.TemporaryDirectory()
        self.rows, self.buffer = rows, buffer
        self.rollout = RolloutConfig(prompts_per_step=size, max_staleness=staleness, fresh_every=5)
        self.filters = FilterConfig(retire_above=retire_above, retire_share=0.5)
        self.history, self.checkpoint = [], None  # for each step, its (draw, fate) pairs
        self.build()
        self.sync_weights()

    def build(self):
        self.workers, self.chosen = [ScriptedWorker(), ScriptedWorker()], None
        self.schedule = StalenessSchedule(
            self.rollout, self.filters, self.buffer(), rows=self.rows, seed=5, steps=STEPS
        )
        self.collector = Collector(self.schedule, range(self.rows), self.workers)

    def run(self, work=None):
        async def and_settle():
            await (work or asyncio.sleep(0))
            for _ in range(5):
                await asyncio.sleep(0)

        self.loop.run_until_complete(and_settle())

    def pending(self):
        return sorted((draw, n) for n, worker in enumerate(self.workers) for draw in worker.pending)

    def pick(self, data):
        draw, number = data.draw(st.sampled_from(self.pending()))
        self.workers[number].oldest.setdefault(draw, self.workers[number].version)
        return draw, self.workers[number]

    def answer(self, draw, worker, outcome):
        oldest = worker.oldest.pop(draw, worker.version)
        done = Drop(draw, outcome, reward=1.0) if isinstance(outcome, str) else None
        worker.pending.pop(draw).set_result(done or Entry(draw, oldest, oldest, [1], [1], [outcome]))
        self.run()

    @precondition(lambda self: self.pending())
    @rule(data=st.data())
    def sample_some_tokens(self, data):
        self.pick(data)

    @precondition(lambda self: self.pending())
    @rule(
        data=st.data(),
        outcomes=st.lists(st.sampled_from([0.0, 1.0, 1.0, "equal rewards", "filtered"]), max_size=4),
    )
    def finish_groups(self, data, outcomes):
        for outcome in outcomes:
            if self.pending():
                self.answer(*self.pick(data), outcome)

    @precondition(lambda self: self.chosen or self.schedule.choose())
    @rule()
    def choose_the_next_step_early(self):
        """As the controller does, to pack it: perhaps before the sync, and before other groups finish."""
        chosen = self.loop.run_until_complete(self.collector.wait())
        assert self.chosen in (None, chosen)
        self.chosen = chosen

    @precondition(lambda self: self.version == self.schedule.step and (self.chosen or self.schedule.choose()))
    @rule()
    def train(self):
        self.choose_the_next_step_early()
        taken = self.loop.run_until_complete(self.collector.take())
        entries, drops = taken.entries, taken.drops
        assert entries == self.chosen
        self.chosen = None
        assert len(entries) == self.rollout.prompts_per_step
        assert [entry.draw for entry in entries] == sorted(entry.draw for entry in entries)
        assert all(
            0 <= self.version - entry.oldest_version <= self.rollout.max_staleness for entry in entries
        )
        if taken.step % 5 == 0:
            assert all(entry.oldest_version == self.version for entry in entries)
        self.history.append(
            [(e.draw, "trained") for e in entries] + [(d.draw, f"dropped: {d.reason}") for d in drops]
        )

    @rule()
    def sync_weights(self):
        self.version = self.schedule.step
        self.run(self.collector.resume(self.version))

    @precondition(lambda self: self.version == self.schedule.step)
    @rule()
    def save(self):
        self.checkpoint = Path(tempfile.mkdtemp(dir=self.folder.name)), self.rollout
        self.run(self.collector.save(self.checkpoint[0]))

    @precondition(lambda self: self.checkpoint)
    @rule(changes=st.sampled_from([{}, {}, {"max_staleness": 0}, {"prompts_per_step": 1}]))
    def crash_and_resume(self, changes):
        self.run(self.collector.close())
        folder, saved = self.checkpoint
        self.rollout = saved.model_copy(update=changes)
        self.build()

        async def restore():
            self.collector.restore(folder, keep_samples=self.rollout == saved)

        self.run(restore())
        del self.history[self.schedule.step :]
        self.sync_weights()

    @invariant()
    def the_ledger_balances(self):
        ledger = self.schedule.ledger
        assert self.collector.error is None
        settled = [pair for step in self.history for pair in step]
        assert len(dict(settled)) == len(settled), "a prompt was settled twice in one epoch"
        assert all(ledger.fate(draw) == fate for draw, fate in settled)
        assert all(draw.row == epoch_order(5, draw.epoch, self.rows)[draw.position] for draw, _ in settled)
        assert all(ledger.fate(draw) == "in flight" for draw, _ in self.pending())
        counts = count_fates(ledger)
        assert counts["buffered"] == len(self.schedule.buffer)
        assert counts["trained"] == sum(fate == "trained" for _, fate in settled)

    def teardown(self):
        """Whatever has happened, the run can be finished, and then no prompt is unaccounted for."""
        if not hasattr(self, "loop"):
            return
        try:
            while self.schedule.step < STEPS:
                self.sync_weights()
                for draw, number in self.pending():
                    self.answer(draw, self.workers[number], 0.0)
                self.train()
            self.the_ledger_balances()
            assert not self.pending()
            fates = Counter(fate for step in self.history for _, fate in step)
            assert count_fates(self.schedule.ledger) - fates <= Counter(
                {"in flight": len(self.schedule._again)}
            )
        finally:
            self.run(self.collector.close())
            self.loop.close()
            self.folder.cleanup()


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=100, stateful_step_count=60)


def schedule_of(rows=100, filters=None, **rollout):
    rollout = RolloutConfig(**{"prompts_per_step": 4} | rollout)
    return StalenessSchedule(rollout, filters or FilterConfig(), OldestFirst(), rows=rows, seed=0, steps=1000)


def test_a_late_resume_admits_no_more_than_the_bound_allows():
    state = schedule_of().state() | {"step": 100}
    schedule = schedule_of(max_staleness=1)
    schedule.restore(state, keep_samples=True)
    assert len(schedule.admit(100)) == 8


def test_a_step_does_not_wait_for_a_slow_group_that_has_time():
    schedule = schedule_of(max_staleness=1)
    slow, *others = schedule.admit(0)
    for draw in others[:4]:
        schedule.finish(Entry(draw, None, 0, [1], [1], [0.0]))
    assert [entry.draw for entry in schedule.choose()] == others[:4]
    assert slow in schedule.in_flight


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        (DropReason.TOO_LONG, "every training prompt is too long"),
        ("rejected", "every training prompt is rejected"),
        ("filtered", "20 groups in a row were dropped.* filtered: 20"),
    ],
)
def test_a_run_that_can_never_fill_a_batch_says_why(reason, expected):
    schedule = schedule_of(rows=3, filters=FilterConfig(max_drops_in_a_row=20))
    with pytest.raises(MegarlError, match=expected):
        for _ in range(20):
            for draw in schedule.admit(0):
                schedule.drop(Drop(draw, reason))


def test_a_workers_error_reaches_whoever_waits_for_a_batch():
    class Broken(ScriptedWorker):
        async def collect(self, *_):
            raise MegarlError("no more")

    async def wait():
        collector = Collector(schedule_of(), range(100), [Broken()])
        await collector.resume(0)
        await collector.wait()

    with pytest.raises(MegarlError, match="no more"):
        asyncio.run(wait())


def test_a_worker_that_answers_nothing_ends_the_run():
    class Stuck(ScriptedWorker):
        async def counts(self):
            await asyncio.Event().wait()

    with pytest.raises(MegarlError, match="worker has answered nothing"):
        asyncio.run(Collector(schedule_of(), range(100), [Stuck()]).watch_workers(0.01))


@pytest.mark.parametrize(("in_flight", "expected"), [("BD", "AC"), ("BCD", None)])
def test_the_example_at_the_head_of_the_schedule(in_flight, expected):
    rollout = RolloutConfig(prompts_per_step=2, max_staleness=2)
    schedule = StalenessSchedule(rollout, FilterConfig(), NewestFirst(), rows=6, seed=0, steps=9)
    schedule.step, names = 4, {}
    for version, admitted in ((2, "AB"), (3, "CD"), (4, "EF")):
        for name, draw in zip(admitted, schedule.admit(version), strict=True):
            names[name] = draw
    schedule.in_flight[names["B"]] = 6  # as if it had been admitted a version later
    for name, oldest in {"A": 2, "C": 3, "E": 4, "F": 4}.items():
        if name not in in_flight:
            schedule.finish(Entry(names[name], name, oldest, [1], [1], [0.0]))
    chosen = schedule.choose()
    assert (chosen and "".join(entry.payload for entry in chosen)) == expected
