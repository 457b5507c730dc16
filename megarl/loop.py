"""The training loop. Read this first.

Every learner rank runs it. Step s trains policy version s - 1 and produces version s:

    learner   wait for a batch | train          | sync weights | wait for a batch | train ...
    servers   generate with version s - 1       | paused       | generate with version s ...

The servers go on generating while the learner trains, as far ahead as `rollout.max_staleness` allows.
Synchronous training is the same loop with a staleness of 0. A response that the pause cuts off is
continued under the new weights (a partial rollout).

Colocated roles share their GPUs, so one sleeps while the other works. Otherwise `turns` does nothing.

    learner   asleep                      | train  | sync weights | asleep ...
    servers   generate with version s - 1 | asleep | paused       | generate with version s ...

A failure of the rollouts, a reward or an evaluation costs no training: the loop saves before it raises.

The loop decides the order of the phases and nothing else. It reaches the other roles through the
protocols below, and `megarl.job.training` says what stands behind each.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from megarl.checkpoint.manager import CheckpointManager
from megarl.checkpoint.timers import Timer
from megarl.cluster.peers import Peers
from megarl.cluster.turns import GpuTurns
from megarl.errors import RolloutFailure
from megarl.evaluation.metrics import Evaluation
from megarl.monitor.monitor import Monitor
from megarl.records import Batch, Endpoint, Metrics, NeedsWeights, SyncResult
from megarl.rollout.logprob_gap import check_gap
from megarl.rollout.metrics import StepReport
from megarl.rundir.folder import RunFolder
from megarl.storage.atomic import write_atomically


class BatchSource(Protocol):
    """Where each step's batch comes from."""

    def next(
        self, stop: Callable[[], bool], dump: Path | None
    ) -> tuple[Batch, StepReport] | NeedsWeights | None:
        """Wait for this rank's part of the next batch, and write the whole of it to `dump` if given.

        Returns None if `stop` turns true first. After `NeedsWeights`, sync and ask again.
        """


class Trainer(Protocol):
    """What turns a batch into new weights: the learner."""

    def step(self, batch: Batch, step: int) -> Metrics: ...


class Servers(Protocol):
    """The inference servers, whose generation stops while their weights change."""

    def pause(self, version: int) -> list[Endpoint]:
        """Stop all generation, and return the servers that do not have this policy version yet."""

    def resume(self, version: int, servers: list[Endpoint], failed: Mapping[str, str]) -> Metrics:
        """Generate again, now that `servers` were sent this version. The `failed` ones are restarted."""


class WeightSender(Protocol):
    """What copies the learner's weights into servers: the weight sync."""

    def sync_weights(self, version: int, servers: list[Endpoint]) -> SyncResult: ...


class Evaluator(Protocol):
    """What runs the held-out prompts on the servers."""

    def evaluate(self, stop: Callable[[], bool], trajectories: Path) -> Evaluation | NeedsWeights | None:
        """Wait for an evaluation, or return None if `stop` turns true first.

        After `NeedsWeights`, sync and ask again: the same one goes on.
        """


class Exporter(Protocol):
    """What keeps models along the way."""

    def periodic(self, step: int) -> None: ...

    def offer(self, step: int, metrics: Metrics) -> None:
        """Keep the present weights if these metrics make them the best so far."""


@dataclass(frozen=True, kw_only=True)
class Loop:
    """A run from its first step to its exported model. All ranks call its methods together."""

    batches: BatchSource
    learner: Trainer
    servers: Servers
    weight_sync: WeightSender
    turns: GpuTurns
    evaluator: Evaluator | None  # None if the run evaluates nothing
    export: Callable[[], None]  # writes the final model
    exports: Exporter

    steps: int
    max_logprob_gap: float | None
    dump_samples: bool
    eval_timer: Timer
    checkpoint_timer: Timer
    export_timer: Timer

    checkpoints: CheckpointManager
    ranks: Peers
    folder: RunFolder
    monitor: Monitor

    def restore(self) -> int:
        """Load the latest checkpoint if there is one, and return the last step trained."""
        with self.monitor.phase("load"):
            self.turns.wake_learner()
            return self.checkpoints.restore(self._timers)

    def run(self, step: int) -> None:
        """Train from the step after `step` until the last, or until the run is asked to stop."""
        start = step
        try:
            with self.monitor.phase("sync"):  # servers start with dummy weights
                self._sync_weights(version=step)
            if step == 0:
                self._evaluate(0, stop=self.folder.stop_requested)  # the next start would repeat it anyway
            self.monitor.begin(step)

            while step < self.steps:
                with self.monitor.phase("wait"):
                    delivery = self._next_batch(version=step)
                if delivery is None:
                    break
                batch, report = delivery
                with self.monitor.phase("train"):
                    self.turns.wake_learner()  # colocated servers sleep; others go on generating
                    step += 1
                    metrics = report.metrics | self.learner.step(batch, step)
                check_gap(metrics, self.max_logprob_gap, on_policy=report.on_policy)
                try:
                    with self.monitor.phase("sync"):
                        metrics |= self._sync_weights(version=step)
                finally:  # the step is trained even if the servers are gone
                    self.monitor.trained(step, metrics, report.examples, report.dropped, report.snapshot)
                self._end_step(step, report.epochs_done, metrics)
        except RolloutFailure:
            self._end_run(step)
            raise

        self._end_run(step)
        if step >= self.steps:
            if step > start:  # otherwise only the export was left to do
                self._evaluate(step)
            self.monitor.finished(step)

    def _sync_weights(self, version: int) -> Metrics:
        self.turns.wake_weights()  # a server that has slept needs them all
        due = self.servers.pause(version)
        result = self.weight_sync.sync_weights(version, due)
        self.turns.wake_servers()  # the learner sleeps, and can still save and export
        return result.metrics | self.turns.take_metrics() | self.servers.resume(version, due, result.failed)

    def _next_batch(self, version: int) -> tuple[Batch, StepReport] | None:
        """The batch that trains `version`, or None if the run has been asked to stop."""
        dump = self.folder.samples(version + 1) if self.dump_samples else None
        return self._wait_for(lambda: self.batches.next(self.folder.take_stop_request, dump), version)

    def _evaluate(self, step: int, stop: Callable[[], bool] = lambda: False) -> None:
        """Evaluate the present weights. Training waits, so that every response comes from one version."""
        if evaluator := self.evaluator:
            with self.monitor.phase("eval"):
                result = self._wait_for(lambda: evaluator.evaluate(stop, self.folder.held_out(step)), step)
            if result:
                self.monitor.evaluated(step, result.metrics, result.examples)
                self.exports.offer(step, result.metrics)

    def _wait_for[T](self, ask: Callable[[], T | NeedsWeights], version: int) -> T:
        """Wait for something that the servers generate, and send weights to any that restarts meanwhile.

        Leaving that to the next step's sync could wait for ever: the restarted server may be the only one.
        """
        while isinstance(answer := ask(), NeedsWeights):
            self._sync_weights(version)
        return answer

    def _end_step(self, step: int, epochs_done: int, metrics: Metrics) -> None:
        """Write the exports and the checkpoint that may be due after a step, and only then evaluate."""
        # Rank 0's clock decides, so that all ranks take the same branch.
        eval_due, checkpoint_due, export_due = self.ranks.run_on_rank0(lambda: self._due(step, epochs_done))
        last = step == self.steps
        evaluates = self.evaluator is not None and (eval_due or last)
        if not evaluates:
            self.monitor.complete_step()
        with self.monitor.phase("export"):  # first, so that no resume skips one
            self.exports.offer(step, metrics)
            if export_due:
                self.exports.periodic(step)
        with self.monitor.phase("checkpoint"):
            if checkpoint_due:
                self.checkpoints.save(step, self._timers)
            self.checkpoints.finalize(block=evaluates)
        if evaluates and not last:  # the last one waits for the export too
            self._evaluate(step)

    def _due(self, step: int, epochs_done: int) -> tuple[bool, bool, bool]:
        # A run that has been asked to stop may have time for a checkpoint, but not for an evaluation too.
        eval_due = self.eval_timer.due(step, epochs_done) and not self.folder.stop_requested()
        return (
            eval_due,
            self.checkpoint_timer.due(step, epochs_done),
            self.export_timer.due(step, epochs_done),
        )

    def _end_run(self, step: int) -> None:
        """Save all that has been trained, and export the model if that was the last step."""
        with self.monitor.phase("checkpoint"):
            self.checkpoints.save(step, self._timers)
            self.checkpoints.finalize(block=True)
        if step < self.steps:
            self.monitor.stopped(step)
            return
        with self.monitor.phase("export"):
            self.export()
        self.ranks.run_on_rank0(lambda: write_atomically(self.folder.exported_step, b"%d\n" % step))

    @property
    def _timers(self) -> dict[str, Timer]:
        """The timers, under the names that checkpoints store."""
        return {"eval": self.eval_timer, "checkpoint": self.checkpoint_timer, "export": self.export_timer}
