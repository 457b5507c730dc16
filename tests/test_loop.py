"""The order of the loop's phases, with real checkpoints and records, and roles that only note their calls."""

import io
import json
from types import SimpleNamespace

import pytest

from megarl.checkpoint.manager import CheckpointManager, ResumePoint
from megarl.checkpoint.timers import Timer
from megarl.cluster.turns import GpuTurns
from megarl.config.section import Every
from megarl.errors import MegarlError, RolloutFailure
from megarl.evaluation.metrics import Evaluation
from megarl.loop import Loop
from megarl.monitor.console import Console
from megarl.monitor.monitor import Monitor
from megarl.records import Batch, DroppedPrompt, DropReason, NeedsWeights, SyncResult
from megarl.rewards.scores import FAILURES
from megarl.rollout.metrics import StepReport
from megarl.rundir.checkpoints import CheckpointStore
from megarl.rundir.folder import RunFolder
from tests.rollout.harness import MODEL, make_job

ONE_RANK = SimpleNamespace(run_on_rank0=lambda decision: decision(), barrier=lambda: None)
EVALUATION = {"eval/reward": 0.5, "eval/pass@1": 0.5, "eval/prompts": 1, "eval/too_long": 0} | {
    f"eval/reward_{status}": 0 for status in FAILURES
}


class Roles:
    """Everything behind the loop's protocols. `calls` lists what the loop asked for."""

    def __init__(self, path):
        self.config = make_job(path, "monitor.tensorboard=false").config
        self.folder, self.calls = RunFolder(self.config.run.dir), []
        self.folder.path.mkdir(exist_ok=True)
        self.interrupts = []  # the calls that answer `NeedsWeights`, once each
        self.failures = {}  # the calls that raise, with what
        self.learner_metrics, self.stop_during = {"train/fresh_gap_mean": 0.0}, None

    def run(self, steps, *, evaluates=False, eval_every=None, checkpoint_every=None, colocated=False):
        config, store = self.config, CheckpointStore(self.folder.checkpoints, keep=9)
        monitor = Monitor(config.monitor, self.folder, Console(shown := io.StringIO(), steps))
        resume_point = ResumePoint.find(config, MODEL, store)
        learner_state = SimpleNamespace(save=lambda *_, **__: None, load=lambda _: self.calls.append("load"))
        loop = Loop(
            batches=self,
            learner=self,
            servers=self,
            weight_sync=self,
            turns=GpuTurns(
                self.occupant("learner"), self.occupant("servers"), lambda: None, colocated=colocated
            ),
            evaluator=self if evaluates else None,
            export=lambda: self.calls.append("export"),
            exports=SimpleNamespace(offer=lambda *_: None),
            export_timer=Timer(Every()),
            steps=steps,
            max_logprob_gap=0.25,
            dump_samples=False,
            eval_timer=Timer(eval_every or Every()),
            checkpoint_timer=Timer(checkpoint_every or Every()),
            checkpoints=CheckpointManager(
                config.checkpoint, "float32", ONE_RANK, store, resume_point, learner_state, self
            ),
            ranks=ONE_RANK,
            folder=self.folder,
            monitor=monitor,
        )
        self.calls.clear()
        self.trained = 0
        self.trained = loop.restore()
        with monitor.recording(config):
            loop.run(self.trained)
        return shown.getvalue()

    def occupant(self, role):
        return SimpleNamespace(
            keep=lambda held: self._interrupted(f"{role} {held.name.lower()} {self.trained}")
        )

    def story(self, *kinds):
        """The calls of these kinds, or all of them."""
        return ", ".join(call for call in self.calls if not kinds or call.split()[0] in kinds)

    def _interrupted(self, call):
        self.calls.append(call)
        if call in self.failures:
            raise self.failures[call]
        if interrupted := call in self.interrupts:
            self.interrupts.remove(call)
        return interrupted

    def next(self, stop, dump):
        if stop():
            return None
        if self._interrupted(f"next {self.trained + 1}"):
            return NeedsWeights()
        dropped = [DroppedPrompt("p", 0, DropReason.TOO_LONG, "by far")]
        metrics = {"rollout/reward": 0.5, "rollout/signal": 1.0}
        return Batch([]), StepReport(metrics, True, [], dropped, epochs_done=self.trained + 1)

    def step(self, batch, step):
        self.calls.append(f"train {step}")
        self.trained = step
        if step == self.stop_during:
            self.folder.request_stop()
        return self.learner_metrics

    def pause(self, version):
        self.calls.append("pause")
        if failure := self.failures.get(f"pause {version}"):
            raise failure
        return ["a", "b"]

    def sync_weights(self, version, servers):
        assert servers == ["a", "b"]
        self.calls.append(f"sync {version}")
        return SyncResult({"sync/bytes": 8.0}, {"b": "checksum"})

    def resume(self, version, servers, failed):
        assert (version, servers, failed) == (self.trained, ["a", "b"], {"b": "checksum"})
        self.calls.append("resume")
        return {"rollout/overlapped_tokens": 3}

    def evaluate(self, stop, trajectories):
        if stop():
            return None
        assert trajectories == self.folder.held_out(self.trained)
        return NeedsWeights() if self._interrupted(f"eval {self.trained}") else Evaluation(EVALUATION, [])

    def save(self, folder):
        self.calls.append(f"save {self.trained}")

    def restore(self, folder, *, keep_samples):
        self.calls.append("restore")


@pytest.fixture
def roles(tmp_path):
    return Roles(tmp_path)


def test_a_step_takes_a_batch_trains_pauses_syncs_and_resumes(roles):
    shown = roles.run(2)
    assert roles.story() == (
        "pause, sync 0, resume, "
        "next 1, train 1, pause, sync 1, resume, "
        "next 2, train 2, pause, sync 2, resume, "
        "save 2, export"
    )
    from_each_role = {"rollout/reward", "train/fresh_gap_mean", "sync/bytes", "rollout/overlapped_tokens"}
    assert [line["step"] for line in roles.folder.metrics.read() if from_each_role <= line.keys()] == [1, 2]
    first_drop = '{"step": 1, "prompt_id": "p", "epoch": 0, "reason": "too long", "detail": "by far"}\n'
    assert roles.folder.dropped.path.read_text().startswith(first_drop)
    assert "prompts skipped so far as too long: 1 (by far)" in shown


def test_a_restarted_server_is_sent_the_present_weights_during_any_wait(roles):
    roles.interrupts = ["eval 0", "next 2", "next 2", "eval 2"]
    roles.run(2, evaluates=True)
    assert roles.story("sync", "next", "train", "eval") == (
        "sync 0, eval 0, sync 0, eval 0, "
        "next 1, train 1, sync 1, "
        "next 2, sync 1, next 2, sync 1, next 2, train 2, sync 2, "
        "eval 2, sync 2, eval 2"
    )


def test_colocated_roles_take_turns_and_the_one_that_shrinks_goes_first(roles):
    roles.interrupts = ["next 1"]
    roles.run(1, colocated=True)
    assert roles.story() == (
        "servers nothing 0, learner everything 0, "
        "learner weights 0, servers weights 0, pause, sync 0, "
        "learner nothing 0, servers everything 0, resume, "
        "next 1, "  # a restarted server asks for weights
        "servers weights 0, learner weights 0, pause, sync 0, "
        "learner nothing 0, servers everything 0, resume, "
        "next 1, servers nothing 0, learner everything 0, train 1, "
        "learner weights 1, servers weights 1, pause, sync 1, "
        "learner nothing 1, servers everything 1, resume, "
        "save 1, export"
    )
    assert roles.folder.metrics.read()[0]["perf/turn_seconds"] > 0


def test_a_step_whose_servers_could_not_sleep_is_not_saved_as_trained(roles):
    roles.failures = {"servers nothing 1": RolloutFailure("the controller is gone")}
    with pytest.raises(RolloutFailure):
        roles.run(3, colocated=True)
    assert [path.name for path in roles.folder.checkpoints.iterdir()] == ["step_000001"]


def test_evaluations_and_checkpoints_each_follow_their_timer_and_end_the_run(roles):
    roles.run(5, evaluates=True, eval_every=Every(steps=2), checkpoint_every=Every(steps=3))
    assert roles.story("eval", "save") == "eval 0, eval 2, save 3, eval 4, save 5, eval 5"
    assert [line["step"] for line in roles.folder.metrics.read() if "eval/reward" in line] == [0, 2, 4, 5]


def test_a_stopped_run_saves_without_evaluating_and_resumes_with_its_timers(roles):
    roles.stop_during = 2
    assert "Stopped after step 2." in roles.run(5, evaluates=True, eval_every=Every(epochs=2))
    assert roles.story("train", "eval", "save", "export") == "eval 0, train 1, train 2, save 2"
    manifest = json.loads((roles.folder.checkpoints / "step_000002/run/checkpoint.json").read_text())
    assert {name: timer["epochs"] for name, timer in manifest["timers"].items()} == {
        "eval": 2,
        "checkpoint": 2,
        "export": 2,
    }

    roles.run(5, evaluates=True, eval_every=Every(epochs=2))
    assert roles.story("load", "restore", "sync", "eval", "export") == (
        "load, restore, sync 2, sync 3, sync 4, eval 4, sync 5, export, eval 5"
    )


@pytest.mark.parametrize(
    ("call", "story"),
    [
        ("next 1", ""),
        ("next 3", "save 2"),
        ("pause 1", "save 1"),
        ("eval 2", "save 2"),
        ("pause 3", "save 3, export"),
        ("eval 3", "save 3, export"),
    ],
)
def test_a_failure_of_the_rollouts_costs_no_training(roles, call, story):
    roles.failures = {call: RolloutFailure("the reward is broken")}
    with pytest.raises(RolloutFailure, match="the reward is broken"):
        roles.run(3, evaluates=True, eval_every=Every(steps=2))
    assert roles.story("save", "export") == story
    assert len(list(roles.folder.checkpoints.glob("step_??????"))) == bool(story)
    assert [line["step"] for line in roles.folder.metrics.read()] == list(range(roles.trained + 1))


def test_a_run_killed_in_an_evaluation_has_its_checkpoint_and_the_steps_metrics(roles, monkeypatch):
    monkeypatch.setattr("megarl.monitor.monitor.Journal.close", lambda *_: None)  # a kill runs no clean-up
    roles.failures = {"eval 2": KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        roles.run(3, evaluates=True, eval_every=Every(steps=2), checkpoint_every=Every(steps=2))
    assert (roles.folder.checkpoints / "step_000002").exists()
    for _ in range(2):
        roles.folder.rewind(2)
        assert [line["step"] for line in roles.folder.metrics.read() if "sync/bytes" in line] == [1, 2]


def test_a_stop_does_not_wait_for_the_first_evaluation(roles):
    roles.folder.request_stop()
    assert "Stopped after step 0." in roles.run(3, evaluates=True)
    assert roles.story("eval", "train", "save") == ""
    assert not roles.folder.stop_requested()


def test_a_run_with_only_its_export_left_records_nothing_more(roles):
    roles.run(2, evaluates=True)
    metrics = roles.folder.metrics.read()
    roles.run(2, evaluates=True)
    assert roles.story("eval", "train", "save", "export") == "export"
    assert roles.folder.metrics.read() == metrics


@pytest.mark.parametrize(
    ("metrics", "error"),
    [({"train/fresh_gap_mean": 0.3}, MegarlError), ({"train/renamed": 0.0}, RuntimeError)],
)
def test_weights_that_fail_or_escape_the_gap_check_are_neither_served_nor_saved(roles, metrics, error):
    roles.learner_metrics = metrics
    with pytest.raises(error, match="max_logprob_gap"):
        roles.run(2)
    assert roles.calls[-1] == "train 1"
