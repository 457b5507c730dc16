"""The controller: the one process on the rollout side that the learner's ranks talk to.

                 next batch, pause, resume,
                 evaluate, save, restore
    learner rank 0 -----------------------> Controller
                                            |-- Collector --- StalenessSchedule: ledger, buffer
                                            |      | prompts go down, lengths and references come up
                                            |      v
    every rank <--- object store <----------|-- Workers: generate, score, filter, pack
         |          (packed batches)        |      | HTTP
         |                                  |      v
         `--------- weights ----------------|--> SGLang servers
                                            |      ^ start, watch, restart
                                            `-- Fleet

The collector decides which prompts run and which groups a step takes. The fleet knows which servers are up
and which policy version each has. The controller joins the two, and has each step packed while the one
before it trains.

Training payloads (tokens, logprobs, routes) stay in the object store: the controller sees only their
lengths and references, so its time and memory do not grow with them. Evaluation's texts do pass through it.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megarl.agents.sandbox.budget import CreateBudget
from megarl.config.plugins import import_object
from megarl.config.schema import Config
from megarl.data.dataset import held_out_prompts, training_prompts
from megarl.evaluation.metrics import Evaluation, summarise, write_trajectories
from megarl.inference.fleet import Supervisor
from megarl.processes.tasks import gather_or_cancel
from megarl.records import Batch, BatchLayout, DroppedPrompt, Endpoint, Metrics, Reference, Resident
from megarl.rollout.buffer import OldestFirst
from megarl.rollout.collector import Collector
from megarl.rollout.metrics import StepReport, WorkerCounts, reward_metrics, step_metrics
from megarl.rollout.packed_step import PackedStep, pack_step
from megarl.rollout.servers import Fleets
from megarl.rollout.staleness import Drop, StalenessSchedule
from megarl.rollout.worker import Worker
from megarl.rundir.samples import is_shown
from megarl.sampling.responses import EvalGroup


@dataclass(frozen=True)
class Status:
    """How the rollout side is doing, for rank 0 while it waits."""

    needs_weights: bool  # a restarted server is waiting for them
    notices: list[str]  # warnings for the console, each given once
    summary: str


class Controller:
    """Serves the learner's ranks with batches and evaluations. It is a plain class, which Ray only hosts."""

    def __init__(
        self, config: Config, workers: Sequence[Worker], supervisors: Mapping[str, Supervisor]
    ) -> None:
        self._config, self._workers = config, workers
        self._notices: list[str] = []
        self._fleets = Fleets(config, supervisors, workers, self._notices.append)
        self._fleet = self._fleets.policy
        self._evaluating = False
        self._collector: Collector | None = None
        self._batches: list[list[Reference[Batch]]] = []  # [data rank][pipeline stage]
        self._packing: asyncio.Task[PackedStep] | None = None  # the next step's, while this one trains
        self._counts_at_batch = WorkerCounts()  # the workers' totals when the latest batch was made
        self._dumps: list[asyncio.Task[None]] = []  # files of `samples/`, which a step does not wait for
        self._paused_at = 0.0
        self._workers_started = asyncio.Event()
        self._sandbox_budget = CreateBudget(config.agent.sandbox)

    async def start(self) -> None:
        """Read the prompts, and start the workers and the servers in the background."""
        config = self._config
        self._prompts = training_prompts(config.data)
        self._held_out = held_out_prompts(config.data) if config.eval.in_run else {}
        buffer = import_object(config.rollout.buffer)() if config.rollout.buffer else OldestFirst()
        schedule = StalenessSchedule(
            config.rollout,
            config.filter,
            buffer,
            rows=len(self._prompts),
            seed=config.run.seed,
            steps=config.run.steps,
        )
        self._collector = Collector(schedule, self._prompts, self._workers)
        self._collector.spawn(self._fleets.run())
        self._collector.spawn(self._start_workers())

    async def started(self) -> None:
        """Wait until the workers and the servers are ready for the first weights."""
        await self._workers_started.wait()
        await self._fleets.started()

    @property
    def collector(self) -> Collector:
        assert self._collector is not None, "the controller has not been started"
        return self._collector

    async def status(self) -> Status:
        """Report the present state with the notices since the last report, or raise a background error."""
        if self._collector is None:
            return Status(False, [], "reading prompts")
        if self._collector.error:
            raise self._collector.error
        notices = self._notices.copy()
        self._notices.clear()
        needs_weights = self._fleet.needs_weights and self._uses_servers
        return Status(needs_weights, notices, f"{self._fleets.summary}, {self._collector.summary}")

    async def pause(self, version: int) -> list[Endpoint]:
        """Stop all generation, and return the servers that do not have this policy version yet."""
        self._paused_at = time.monotonic()
        await self.collector.pause()
        due = self._fleet.begin_sync(version)
        return due if self._uses_servers else []

    async def resume(self, version: int, servers: list[Endpoint], failed: Mapping[str, str]) -> Metrics:
        """Generate again, now that `servers` were sent this version. The `failed` ones are restarted."""
        while_training = await self._counts() - self._counts_at_batch
        await self._fleet.end_sync(version, servers, failed)
        await self.collector.resume(version)
        return {
            "rollout/overlapped_tokens": while_training.generated_tokens,
            "sync/pause_seconds": time.monotonic() - self._paused_at,
        }

    async def keep(self, resident: Resident) -> None:
        """Have colocated servers hold just this much GPU memory. With less than all, generation stops."""
        if resident < Resident.EVERYTHING:
            await self.collector.drain()
        await self._fleets.colocated.keep(resident)

    async def wait_for_batch(self) -> None:
        """Wait until the next step's groups are ready. It takes none, so a run may safely stop here."""
        self._batches = []  # frees the last step's, which every rank has finished with
        await self.collector.wait()

    async def make_batch(self, layout: BatchLayout, dump: Path | None) -> StepReport:
        """Take the next step's groups, packed for each rank, and begin on those of the step after it."""
        packed = await (self._packing or self._pack_next(layout))
        assert packed.layout == layout, "a run has one layout"
        taken = await self.collector.take()
        entries, version, self._batches = taken.entries, taken.step - 1, packed.batches
        self._fleets.stepped()
        more = taken.step < self._config.run.steps
        self._packing = self.collector.spawn(self._pack_next(layout)) if more else None

        if dump:
            worker = self._workers[taken.step % len(self._workers)]
            labels = [self._prompts[entry.draw.row].label for entry in entries]
            self._dumps = [task for task in self._dumps if not task.done()]
            self._dumps.append(self.collector.spawn(worker.dump([e.payload for e in entries], labels, dump)))
        before, self._counts_at_batch = self._counts_at_batch, await self._counts()
        for notices in await gather_or_cancel(worker.notices() for worker in self._workers):
            self._notices.extend(notices)
        metrics = step_metrics(entries, version, taken.drops, self._counts_at_batch - before, self._config)
        if self._config.has_reward:
            metrics |= reward_metrics(entries, taken.drops, self._source_of, self._config.eval.pass_score)
        return StepReport(
            metrics=metrics,
            on_policy=all(entry.oldest_version == version for entry in entries),
            examples=packed.examples,
            dropped=[self._describe(drop) for drop in taken.drops if not self.collector.repeats(drop)],
            epochs_done=taken.epochs_done,
            snapshot=packed.snapshot,
        )

    async def batch(self, data_rank: int, stage: int) -> list[Reference[Batch]]:
        """One rank's part of the batch. It is in a list so that Ray passes on the reference, not the data."""
        return [self._batches[data_rank][stage]]

    async def schedule(self) -> dict[str, Any]:
        """The schedule's state. Rank 0 keeps a copy, so that it can save even if this process is gone."""
        return self.collector.state()

    async def evaluate(self, trajectories: Path) -> Evaluation:
        """Run the held-out prompts. They bypass the schedule, so the order of training does not change."""
        self._evaluating = True
        groups = await gather_or_cancel(map(self._evaluate_set, self._held_out))
        self._evaluating = False
        sets = dict(zip(self._held_out, groups, strict=True))
        await asyncio.to_thread(write_trajectories, trajectories, sets)
        return summarise(sets, self._config.eval)

    async def make_held_out_batch(self, layout: BatchLayout) -> bool:
        """For SFT, pack all held-out rows as one update, for `batch`. False if none can be used."""
        rows = dict(
            enumerate(prompts[row] for prompts in self._held_out.values() for row in range(len(prompts)))
        )
        if entries := await self._workers[0].demonstrate(rows):
            packed = await pack_step(
                self._workers, entries, replace(layout, updates=1), version=0, with_snapshot=False
            )
            self._batches = packed.batches
        return bool(entries)

    async def save(self, folder: Path) -> None:
        """Write the rollout side's part of a checkpoint."""
        await asyncio.gather(*self._dumps)  # a checkpoint must never be ahead of its samples
        await self.collector.save(folder)

    async def restore(self, folder: Path, keep_samples: bool) -> None:
        """Go on from what `save` wrote. Without `keep_samples`, the open prompts start afresh."""
        self.collector.restore(folder, keep_samples=keep_samples)

    async def reserve_sandbox(self) -> float:
        """The seconds until a worker may create a sandbox. The rate limit is for all workers together."""
        return await self._sandbox_budget.reserve()

    async def close(self) -> None:
        """End the episodes that are under way, so that their sandboxes are deleted."""
        await asyncio.gather(*self._dumps, return_exceptions=True)
        await self.collector.close()
        if self._workers_started.is_set():
            await gather_or_cancel(worker.close() for worker in self._workers)

    @property
    def _uses_servers(self) -> bool:
        """SFT generates only in an evaluation, so its servers are sent weights only then."""
        return self._evaluating or not self._config.sft

    async def _start_workers(self) -> None:
        await gather_or_cancel(worker.start() for worker in self._workers)
        self._workers_started.set()
        await self.collector.watch_workers(self._config.cluster.timeout / 2)

    async def _evaluate_set(self, name: str) -> list[EvalGroup]:
        """Deal one held-out set's rows to the workers in turn, and put the results back in row order."""
        prompts, count = self._held_out[name], len(self._workers)
        shares = await gather_or_cancel(
            worker.evaluate({row: prompts[row] for row in range(number, len(prompts), count)}, name)
            for number, worker in enumerate(self._workers)
        )
        return [shares[row % count][row // count] for row in range(len(prompts))]

    async def _pack_next(self, layout: BatchLayout) -> PackedStep:
        """Pack the next step's groups once they are ready. It takes none, so a checkpoint still has them."""
        entries, step = await self.collector.wait(), self.collector.next_step
        shown = is_shown(step) or step == self._config.run.steps
        return await pack_step(self._workers, entries, layout, version=step - 1, with_snapshot=shown)

    async def _counts(self) -> WorkerCounts:
        return sum(await gather_or_cancel(worker.counts() for worker in self._workers), WorkerCounts())

    def _source_of(self, row: int) -> object:
        return self._prompts[row].row.get("data_source")

    def _describe(self, drop: Drop) -> DroppedPrompt:
        return DroppedPrompt(self._prompts[drop.draw.row].id, drop.draw.epoch, drop.reason, drop.detail)
