"""The rollout side as the learner's ranks see it.

Only rank 0 calls the controller. While it waits it broadcasts the state of the call about once a second,
so that the other ranks sit in no collective long enough to time out, and all take the same branch.
That goes for a failure too: every rank raises `RolloutFailure`, and they can then save together.
"""

import enum
import traceback
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate

from megarl.cluster.ranks import Ranks
from megarl.errors import MegarlError, RolloutFailure
from megarl.evaluation.metrics import Evaluation
from megarl.records import Batch, BatchLayout, Endpoint, Metrics, NeedsWeights, Reference, Resident
from megarl.rollout.controller import Controller, Status
from megarl.rollout.metrics import StepReport
from megarl.rollout.remote import CONTROLLER, Remote, is_ready
from megarl.rollout.resume import abandon_drafts, write_schedule

_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class BatchShard:
    """Which part of each batch is this rank's."""

    layout: BatchLayout
    data_rank: int
    stage: int


@dataclass(frozen=True)
class _Answered[T]:
    value: T


@dataclass(frozen=True)
class _CallFailed:
    cause: str


class _Unanswered(enum.Enum):
    WAITING = enum.auto()
    NEEDS_WEIGHTS = enum.auto()
    STOP = enum.auto()


class RolloutClient:
    """The loop's `BatchSource`, `Servers` and `Evaluator`. All ranks call each method together."""

    def __init__(self, ranks: Ranks, shard: BatchShard, show: Callable[[Status], None]) -> None:
        """`show` is called on rank 0 with each status that the controller gives."""
        self._ranks, self._shard, self._show = ranks, shard, show
        self._controller: Remote[Controller] = Remote.named(CONTROLLER)
        # Calls that are still running in the controller while the loop sends weights, by their method.
        self._interrupted: dict[Callable[..., Any], Reference[Any] | None] = {}
        self._failure: RolloutFailure | None = None  # once there is one, the controller is not called again
        # On rank 0, the schedule as of the latest batch. A checkpoint needs no more of a failed controller.
        self._schedule: dict[str, Any] | None = None
        self._schedule_before: dict[str, Any] | None = None  # as of the batch before that

    def wait_for_servers(self, stop: Callable[[], bool]) -> None:
        """Wait until the workers and all servers have started, or `stop` turns true."""
        while self._call_interruptibly(stop, Controller.started) is _Unanswered.NEEDS_WEIGHTS:
            pass  # the first server is up, and will get its weights with the others

    def next(
        self, stop: Callable[[], bool], dump: Path | None
    ) -> tuple[Batch, StepReport] | NeedsWeights | None:
        """Wait for this rank's part of the next batch. Returns None if `stop` turns true first."""
        ready = self._call_interruptibly(stop, Controller.wait_for_batch)
        if ready is _Unanswered.STOP:
            return None
        if ready is _Unanswered.NEEDS_WEIGHTS:
            return NeedsWeights()
        report = self._call(Controller.make_batch, self._shard.layout, dump)
        batch, schedule = self._fetch_together()
        self._schedule_before, self._schedule = self._schedule, schedule
        return batch, report

    def keep(self, resident: Resident) -> None:
        """Have colocated servers hold just this much GPU memory. With less than all, generation stops."""
        try:
            self._call(Controller.keep, resident)
        except RolloutFailure:
            if resident is Resident.NOTHING:  # the learner cannot wake, so the latest batch stays untrained
                self._schedule = self._schedule_before
            raise

    def pause(self, version: int) -> list[Endpoint]:
        """Stop all generation, and return the servers that do not have this policy version yet."""
        return self._call(Controller.pause, version)

    def resume(self, version: int, servers: list[Endpoint], failed: Mapping[str, str]) -> Metrics:
        """Generate again, now that `servers` were sent this version. The `failed` ones are restarted."""
        return self._call(Controller.resume, version, servers, failed)

    def evaluate(self, stop: Callable[[], bool], trajectories: Path) -> Evaluation | NeedsWeights | None:
        """Run the held-out prompts, and write their responses to `trajectories`. None means `stop`."""
        outcome = self._call_interruptibly(stop, Controller.evaluate, trajectories)
        if outcome is _Unanswered.STOP:
            return None
        return outcome.value if isinstance(outcome, _Answered) else NeedsWeights()

    def held_out_batch(self) -> Batch | None:
        """For SFT, this rank's part of the held-out rows, or None if none can be used."""
        packed = self._call(Controller.make_held_out_batch, self._shard.layout)
        return self._fetch_together()[0] if packed else None

    def save(self, folder: Path) -> None:
        """Write the rollout side's part of a checkpoint.

        If that side has failed, this is the schedule alone, and a resume generates the open prompts again.
        The next call raises the failure, so that the checkpoint is finished first.
        """
        if not self._failure:
            try:
                return self._call(Controller.save, folder)
            except RolloutFailure as failure:
                if self._ranks.is_rank0:
                    self._show(Status(False, [f"this checkpoint holds no samples: {failure}"], "failed"))
        if self._ranks.is_rank0:
            assert self._schedule is not None, "a checkpoint follows a batch"
            abandon_drafts(folder)
            write_schedule(folder, self._schedule, saved=[])

    def restore(self, folder: Path, *, keep_samples: bool) -> None:
        """Go on from what `save` wrote. Without `keep_samples`, the open prompts start afresh."""
        self._call(Controller.restore, folder, keep_samples)

    def _fetch_together(self) -> tuple[Batch, dict[str, Any] | None]:
        fetched = _attempt(self._fetch)
        # A worker may have died when only some ranks had their parts. Then none may begin the step.
        failures = self._ranks.all_gather(fetched if isinstance(fetched, _CallFailed) else None)
        return self._unless_failed(next(filter(None, failures), fetched))

    def _fetch(self) -> tuple[Batch, dict[str, Any] | None]:
        """Fetch this rank's part of the batch from the object store, and on rank 0 the schedule too."""
        controller, shard = self._controller, self._shard
        part = controller.submit(Controller.batch, shard.data_rank, shard.stage)
        schedule = controller.submit(Controller.schedule) if self._ranks.is_rank0 else None
        [batch] = controller.get(part)
        return controller.get(batch), None if schedule is None else controller.get(schedule)

    def _call[**P, R](
        self, method: Callable[Concatenate[Controller, P], Awaitable[R]], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call a method that needs no server to generate, and give every rank its result."""
        while True:
            outcome = self._call_interruptibly(_never, method, *args, **kwargs)
            if isinstance(outcome, _Answered):
                return outcome.value

    def _call_interruptibly[**P, R](
        self,
        stop: Callable[[], bool],
        method: Callable[Concatenate[Controller, P], Awaitable[R]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> _Answered[R] | _Unanswered:
        """Call a method that waits for generation, and return early on `stop` or if a server needs weights.

        In the second case the call goes on in the controller, and the next one of `method` rejoins it.
        """
        if self._failure:
            raise self._failure
        reply: Reference[R] | None = self._interrupted.pop(method, None)

        def poll() -> _Answered[R] | _Unanswered:
            nonlocal reply
            if reply is None:
                reply = self._controller.submit(method, *args, **kwargs)
            return self._poll(reply, stop)

        while True:
            outcome = self._unless_failed(self._ranks.run_on_rank0(lambda: _attempt(poll)))
            if outcome is _Unanswered.NEEDS_WEIGHTS:
                self._interrupted[method] = reply
            if outcome is not _Unanswered.WAITING:
                return outcome

    def _unless_failed[T](self, outcome: T | _CallFailed) -> T:
        if isinstance(outcome, _CallFailed):
            self._failure = RolloutFailure(outcome.cause)
            raise self._failure
        return outcome

    def _poll[R](self, reply: Reference[R], stop: Callable[[], bool]) -> _Answered[R] | _Unanswered:
        """On rank 0: wait a moment for `reply`, and show the controller's status."""
        if stop():
            return _Unanswered.STOP
        done = is_ready(reply, _POLL_SECONDS)
        asked = self._controller.submit(Controller.status)
        if not is_ready(asked, self._ranks.timeout / 2):  # before the other ranks' broadcast times out
            raise MegarlError("the controller has answered nothing for half of cluster.timeout")
        status = self._controller.get(asked)
        self._show(status)
        if done:
            return _Answered(self._controller.get(reply))
        return _Unanswered.NEEDS_WEIGHTS if status.needs_weights else _Unanswered.WAITING


def _attempt[T](action: Callable[[], T]) -> T | _CallFailed:
    """The action's result, or its error in a form that can be sent to the other ranks."""
    try:
        return action()
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, MegarlError):
            return _CallFailed(str(error))
        last_line = str(error).strip().rpartition("\n")[2]
        cause = f"{type(error).__name__}: {last_line:.500}"
        return _CallFailed(f"the rollouts failed with {cause}\nThe traceback is in logs/rank-*.log")


def _never() -> bool:
    return False
