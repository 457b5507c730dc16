"""The collector keeps the workers generating whatever the staleness schedule admits.

The schedule only decides. The collector carries its decisions out, and nothing else changes the schedule.
"""

import asyncio
from collections import Counter
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.data.dataset import PromptDataset
from megarl.errors import MegarlError
from megarl.processes.tasks import gather_or_cancel
from megarl.records import Draw, DropReason, Reference
from megarl.rollout.buffer import Entry
from megarl.rollout.resume import DRAFTS, Samples, read_schedule, samples_file, write_schedule
from megarl.rollout.staleness import Drop, StalenessSchedule
from megarl.rollout.worker import Worker

_PING_SECONDS = 10


@dataclass(frozen=True)
class StepGroups:
    """The groups that one step has taken from the buffer."""

    step: int
    entries: list[Entry]
    drops: list[Drop]  # since the step before
    epochs_done: int


class Collector:
    """Runs a task for each admitted prompt, and hands each step its groups."""

    def __init__(
        self, schedule: StalenessSchedule, prompts: PromptDataset, workers: Sequence[Worker]
    ) -> None:
        self.error: BaseException | None = None  # the first that any background task raised
        self._schedule, self._prompts, self._workers = schedule, prompts, workers
        self._version: int | None = None  # that prompts are admitted for; None until the first sync
        self._load = Counter[int]()  # groups in flight, by worker
        self._chosen: list[Entry] | None = None  # for the next step, which has not taken them yet
        self._tasks: set[asyncio.Task[Any]] = set()
        self._changed = asyncio.Event()

    @property
    def summary(self) -> str:
        """The state of generation, in a few words."""
        in_flight, ready = len(self._schedule.in_flight), len(self._schedule.buffer)
        return f"{in_flight} groups being generated or scored, {ready} ready"

    @property
    def next_step(self) -> int:
        """The step that `wait` chooses groups for."""
        return self._schedule.step + 1

    def spawn[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` in the background. If it raises, so does every wait for a batch."""

        def done(task: asyncio.Task[T]) -> None:
            self._tasks.remove(task)
            self.error = self.error or (None if task.cancelled() else task.exception())
            self._changed.set()

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(done)
        return task

    async def close(self) -> None:
        """Cancel all background work."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def watch_workers(self, patience: float) -> None:
        """Ping the workers for ever, and raise if one is silent for `patience` seconds.

        A worker whose event loop is blocked cannot enforce any of its own timeouts.
        """
        while True:
            try:
                await asyncio.wait_for(
                    gather_or_cancel(worker.counts() for worker in self._workers), patience
                )
            except TimeoutError:
                raise MegarlError(
                    "a rollout worker has answered nothing for half of cluster.timeout; "
                    "is filter.function stuck?"
                ) from None
            await asyncio.sleep(min(patience, _PING_SECONDS))

    async def pause(self) -> None:
        """Stop generation for a weight sync. Each response keeps the tokens that it has so far."""
        await gather_or_cancel(worker.pause() for worker in self._workers)

    async def drain(self) -> None:
        """Cut off all requests until `resume`, whatever `sync.pause` is, and take in their tokens."""
        await gather_or_cancel(worker.drain() for worker in self._workers)

    async def resume(self, version: int) -> None:
        """Continue the partial rollouts and admit more prompts, now that the servers have this version."""
        await gather_or_cancel(worker.resume(version) for worker in self._workers)
        self._version = version
        self._admit()

    async def wait(self) -> list[Entry]:
        """Wait until the next step's groups are ready, and return them. They stay in the buffer.

        The choice stands until `take`, so that they can be packed early. It cannot go out of date: a group
        that finishes only gains time, and `admit` counts the chosen groups among those that fill its room.
        """
        while self.error is None:
            self._chosen = self._chosen or self._schedule.choose()
            if self._chosen:
                return self._chosen
            self._changed.clear()
            await self._changed.wait()
        raise self.error

    async def take(self) -> StepGroups:
        """Wait for the next step's groups, and record them as trained."""
        entries, self._chosen = await self.wait(), None
        drops = self._schedule.take(entries)
        return StepGroups(self._schedule.step, entries, drops, self._schedule.ledger.epochs_done)

    def repeats(self, drop: Drop) -> bool:
        """Whether a drop says nothing new: its prompt was retired in an earlier epoch already."""
        return drop.reason == DropReason.RETIRED and self._schedule.ledger.dropped_before(
            drop.draw, drop.reason
        )

    def state(self) -> dict[str, Any]:
        """All that a checkpoint keeps of the schedule."""
        return self._schedule.state()

    async def save(self, folder: Path) -> None:
        """Write the schedule and the open prompts' samples into `folder`.

        Generation pauses only while the partial rollouts are copied, and not while they are written.
        """
        assert self._version is not None
        (drafts := folder / DRAFTS).mkdir()
        await self.drain()
        references: dict[Draw, Reference[Samples]] = {}
        for unfinished in await gather_or_cancel(worker.unfinished() for worker in self._workers):
            references |= unfinished
        # Nothing is awaited until `state` is built, so no group can finish between reading these.
        references |= {entry.draw: entry.payload for entry in self._schedule.buffer}
        draws = sorted(references.keys() & self._schedule.ledger.open)
        state = self.state()
        await self.resume(self._version)
        shares = [draws[number :: len(self._workers)] for number in range(len(self._workers))]
        await gather_or_cancel(
            worker.save({samples_file(drafts, draw): references[draw] for draw in share})
            for worker, share in zip(self._workers, shares, strict=True)
        )
        if self.error:  # rank 0 may have seen it, and be finishing the checkpoint from its own copy
            raise self.error
        for file in list(drafts.iterdir()):
            file.rename(folder / file.name)
        drafts.rmdir()
        write_schedule(folder, state, saved=draws)

    def restore(self, folder: Path, *, keep_samples: bool) -> None:
        """Load what `save` wrote, and hand the saved samples back to the workers."""
        state, saved = read_schedule(folder)
        for draw in self._schedule.restore(state, keep_samples=keep_samples):
            self.spawn(self._collect(draw, samples_file(folder, draw) if draw in saved else None))

    def _admit(self) -> None:
        if self._version is None:
            return
        for draw in self._schedule.admit(self._version):
            self.spawn(self._collect(draw, None))

    async def _collect(self, draw: Draw, saved: Path | None) -> None:
        """Have the least busy worker make one prompt's group, and tell the schedule how that ended."""
        number = min(range(len(self._workers)), key=self._load.__getitem__)
        self._load[number] += 1
        outcome = await self._workers[number].collect(draw, self._prompts[draw.row], saved)
        self._load[number] -= 1
        if isinstance(outcome, Drop):
            self._schedule.drop(outcome)
            self._admit()  # another prompt takes its place
        else:
            self._schedule.finish(outcome)
