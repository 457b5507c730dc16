"""Runs that are killed, stopped or starved of servers lose nothing."""

import re
import shutil
import signal
from collections import Counter
from pathlib import Path

import pytest

from megarl.data.order import epoch_order
from tests.end_to_end import oracle
from tests.support.runs import SEARCH_PATH, megarl_train, read_lines, read_samples, torchrun, train, write_job

pytestmark = pytest.mark.engines

ROWS = 10
FAULTS = Path(__file__).with_name("faults.py")
SERVER_FAULTS = {
    "kill generating": "warning: restarting",
    "kill syncing": "which (failed a weight sync|stopped)",  # whichever the controller learns first
    "hang generating": "which answered nothing",
}


def steps_done(run):
    return len(read_lines(run / "metrics.jsonl"))


def trained(run):
    return [[(s["epoch"], s["prompt_id"], s["tokens"]) for s in step] for step in read_samples(run)]


def assert_nothing_lost(run, steps, bound, group_size=3):
    """Each prompt that was drawn was trained once in its epoch or has a reason, and none was too old."""
    assert [line["step"] for line in read_lines(run / "metrics.jsonl")] == list(range(1, steps + 1))
    samples = read_samples(run)
    fates = Counter((sample["epoch"], sample["prompt_id"]) for step in samples for sample in step)
    retired = {}  # the epoch of each prompt's retirement, whose one line stands for the later epochs too
    for line in read_lines(run / "dropped.jsonl"):
        assert line["reason"]
        fates[line["epoch"], line["prompt_id"]] += group_size
        if line["reason"] == "retired":
            assert retired.setdefault(line["prompt_id"], line["epoch"]) == line["epoch"]
    order = ((epoch, row) for epoch in range(len(fates)) for row in epoch_order(0, epoch, ROWS))
    drawn = [(epoch, row) for epoch, row in order if epoch <= retired.get(row, epoch)][: len(fates)]
    assert fates == dict.fromkeys(drawn, group_size)
    ages = [
        step - 1 - version
        for step, batch in enumerate(samples, start=1)
        for sample in batch
        for version, sampled in zip(sample["versions"], sample["loss_mask"], strict=True)
        if sampled
    ]
    assert min(ages) >= 0
    assert max(ages) == bound


@pytest.mark.parametrize("kills", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_synchronous_run_that_is_killed_ends_as_an_unbroken_one(tmp_path, moe_model, kills):
    settings = {
        "run": {"steps": 12},
        "checkpoint": {"every": {"steps": 2}, "keep": 1},
        "optimizer": {"lr": 1e-3, "eps": 1e-6, "warmup_steps": 8},
        "filter": {"function": f"{FAULTS}:dislike_some", "retire_above": 0.5},
    }
    unbroken, job = (write_job(tmp_path / name, moe_model, rows=ROWS, **settings) for name in "ab")
    with torchrun(unbroken) as command:
        command.succeed()
    run = tmp_path / "b/run"

    if kills == 2:
        with torchrun(job) as command:  # between two checkpoints; leaving the block kills torchrun
            command.until(lambda: steps_done(run) >= 3, every=0.005)
    with megarl_train(job) as command:  # while a checkpoint is being written
        command.until(lambda: steps_done(run) >= 5)
        [rank] = command.find("megarl/train.py")
        command.until(lambda: any(run.glob("checkpoints/*.incomplete/run/schedule.*")), every=0.001)
        rank.kill()
        assert command.wait() == 1
    assert "learner rank 0 was killed by SIGKILL" in command.output
    assert len(list(run.glob("checkpoints/*"))) == 2
    train(job, "parallel.ep=2")

    assert trained(run) == trained(tmp_path / "a/run")
    assert {line["reason"] for line in read_lines(run / "dropped.jsonl")} == {"filtered", "retired"}
    assert_nothing_lost(run, steps=12, bound=0)
    assert oracle.difference(oracle.load(run / "hf"), oracle.load(tmp_path / "a/run/hf")) < 1e-5
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step_000012"]


@pytest.mark.slow
def test_an_asynchronous_run_survives_a_stop_and_a_dead_rank(tmp_path, moe_model):
    job = write_job(
        tmp_path,
        moe_model,
        rows=ROWS,
        run={"steps": 16},
        rollout={"max_staleness": 2, "max_new_tokens": 60},
        checkpoint={"every": {"steps": 3}},
        filter={"function": f"{FAULTS}:dislike_some"},
    )
    run = tmp_path / "run"
    with megarl_train(job) as command:
        command.until(lambda: steps_done(run) >= 4)
        command.process.send_signal(signal.SIGINT)
        command.succeed()
    stopped = steps_done(run)
    assert f"Stopped after step {stopped}." in command.output
    assert list(run.glob(f"checkpoints/step_{stopped:06d}/run/samples_*"))
    assert not (run / "STOP").exists()

    with torchrun(job, ranks=2, flags=["--max-restarts", 1]) as command:
        command.until(lambda: steps_done(run) >= 10)
        command.find("megarl/train.py")[-1].kill()
        command.succeed()
    assert command.output.count("Resuming from") == 2
    assert_nothing_lost(run, steps=16, bound=2)
    metrics = read_lines(run / "metrics.jsonl")
    assert sum(line["rollout/overlapped_tokens"] for line in metrics) > 0
    assert sum(line["rollout/reprefill_tokens"] for line in metrics) > 0


@pytest.mark.parametrize(
    "faults",
    [["kill generating", "hang generating"], pytest.param(list(SERVER_FAULTS), marks=pytest.mark.slow)],
    ids=len,
)
def test_servers_that_die_or_hang_are_replaced(tmp_path, moe_model, faults):
    servers = {"count": 2, "hang_timeout": 30}
    rollout = {"max_new_tokens": 60, "servers": servers}
    job = write_job(tmp_path, moe_model, rows=ROWS, run={"steps": 10_000}, rollout=rollout)
    run, trap = tmp_path / "run", tmp_path / "trap"
    path = f"{FAULTS.with_name('traps')}:{SEARCH_PATH}"
    with megarl_train(job, PYTHONPATH=path, MEGARL_TEST_TRAP=str(trap)) as command:
        for count, fault in enumerate(faults, start=1):
            # Both must be serving, which shows in the bytes that a sync delivers.
            start = steps_done(run)
            command.until(lambda start=start: both_served_since(run, start), every=0.5)
            trap.write_text(fault)
            command.until(lambda count=count: command.output.count("warning: restarting") == count)
        start = steps_done(run)
        command.until(lambda: steps_done(run) > start + 1)
        (run / "STOP").touch()
        command.succeed()
    warnings = [line for line in command.output.splitlines() if line.startswith("warning: restarting")]
    for fault, warning in zip(faults, warnings, strict=True):
        assert re.search(SERVER_FAULTS[fault], warning)
    assert_nothing_lost(run, steps=steps_done(run), bound=0)
    assert not (run / "dropped.jsonl").exists()
    metrics = read_lines(run / "metrics.jsonl")
    assert max(line["train/logprob_gap_max"] for line in metrics) < 1e-4
    assert sum(line["rollout/retries"] for line in metrics) > 0


def both_served_since(run, step):
    sent = [line["sync/bytes"] for line in read_lines(run / "metrics.jsonl")]
    return any(count == sent[0] for count in sent[step + 1 :]) and sent[-1] == sent[0]


def test_an_error_in_a_reward_ends_every_rank_with_its_cause_after_a_checkpoint(tmp_path, moe_model):
    reward = {"function": f"{FAULTS}:breaks_after_two_steps"}
    job = write_job(tmp_path, moe_model, run={"steps": 9}, reward=reward, parallel={"ep": 2})
    (run := tmp_path / "run").mkdir()
    (run / "STOP").touch()
    with megarl_train(job) as command:
        assert command.wait() == 1
    assert command.output.count("error: ") == 1
    assert "raised ValueError: cannot score this" in command.output
    assert "Traceback" not in command.output
    assert "Removed a STOP file" in command.output
    assert steps_done(run) >= 2
    assert [path.name for path in (run / "checkpoints").iterdir()] == [f"step_{steps_done(run):06d}"]

    shutil.rmtree(run / "checkpoints")
    with megarl_train(job) as command:
        assert command.wait() == 1
    assert "had checkpoints" in command.output


@pytest.mark.slow
def test_no_accident_on_the_rollout_side_costs_a_trained_step(tmp_path, moe_model):
    job = write_job(
        tmp_path,
        moe_model,
        rows=ROWS,
        run={"steps": 10_000},
        rollout={"max_staleness": 1},
        reward={"function": f"{FAULTS}:breaks_on_held_out_rows"},
        checkpoint={"every": {"steps": 10_000}},
    )
    run = tmp_path / "run"
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup the run would inherit that it is ignored
    accidents = [
        ("megarl train", signal.SIGHUP, "Stopping after a checkpoint"),
        ("ray::_ControllerActor", signal.SIGKILL, "error: the process of controller is gone"),
        ("ray::_WorkerActor", signal.SIGKILL, "error: the process of worker-0 is gone"),
        ("raylet/raylet", signal.SIGKILL, "; see logs/ray-"),
    ]
    for victim, number, message in accidents:
        start = steps_done(run)
        with megarl_train(job) as command:
            command.until(lambda start=start: steps_done(run) >= start + 2)
            (command.process if number == signal.SIGHUP else command.find(victim)[0]).send_signal(number)
            assert command.wait() == (number != signal.SIGHUP), command.output
        assert message in command.output
        if "learner rank 0 exited" not in command.output or "raylet" not in victim:  # Ray may end it first
            assert (run / f"checkpoints/step_{steps_done(run):06d}").exists()

    (held_out := tmp_path / "held.jsonl").write_text('{"prompt": "1=", "label": "held out"}')
    steps = steps_done(run) + 3
    with megarl_train(job, f"run.steps={steps}", f"data.eval={held_out}") as command:
        assert command.wait() == 1
    assert "cannot score this" in command.output
    assert f"run.steps: 10000 -> {steps}" in command.output
    assert (run / "hf/model.safetensors").exists()
    assert_nothing_lost(run, steps=steps, bound=1)

    with megarl_train(job, f"run.steps={steps}") as command:
        command.succeed()
    assert "nothing to train" in command.output
    assert "Writing the model" not in command.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_to_torchrun_leaves_nothing(tmp_path, moe_model, number):
    with torchrun(write_job(tmp_path, moe_model)) as command:
        command.until(lambda: command.find("sglang::server"), every=0.5)
        command.process.send_signal(number)
        assert command.wait() != 0


def test_a_server_that_computes_something_else_stops_the_run(tmp_path, moe_model):
    args = {"json_model_override_args": {"rms_norm_eps": 100.0}}
    job = write_job(tmp_path, moe_model, rollout={"servers": {"args": args}}, sync={"max_logprob_gap": 0.01})
    with megarl_train(job) as command:
        assert command.wait() == 1
    assert "logprobs differ by" in command.output
    assert not (tmp_path / "run/hf").exists()
