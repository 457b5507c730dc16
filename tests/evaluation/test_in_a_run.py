"""One real run, and the watcher on its checkpoints."""

import json

import pytest

from megarl.data.order import epoch_order
from megarl.rundir.evaluations import EvalResults
from tests.support.rewards import noisy_reward
from tests.support.runs import (
    MEGARL,
    Command,
    megarl_train,
    read_lines,
    read_samples,
    write_job,
)
from tests.support.surface import documented_metrics

pytestmark = pytest.mark.engines

REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    total = sum(map(ord, solution_str + ground_truth))
    if ground_truth == "3":
        raise ValueError("not this one")
    return float("nan") if total % 5 == 0 else total % 17 / 16
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory, moe_model):
    folder = tmp_path_factory.mktemp("it's a run")
    (folder / "reward.py").write_text(REWARD)
    rows = [f"{'1' * 300 if row == 5 else row * 37}=;{row}" for row in range(12)]
    (folder / "train.csv").write_text("\r\n".join(["Sums", "Question;Answer", *rows]), encoding="utf-16")
    held_out = [{"messages": [{"role": "user", "content": f"{n}="}], "answer": str(n)} for n in range(10, 16)]
    (folder / "few.json").write_text(json.dumps(held_out, indent=2))
    job = write_job(
        folder,
        moe_model,
        run={"steps": 3},
        data={
            "train": str(folder / "train.csv"),
            "eval": [str(folder / "few.json"), str(folder / "train.csv")],
        },
        reward={"function": f"{folder}/reward.py:compute_score"},
        eval={"every": {"steps": 2}},
        resources={"worker": {"cpus": 1, "memory_gib": 0.1}},
    )
    with megarl_train(job) as command:
        command.succeed()
    return job, folder / "run", command.output


def test_a_run_warns_that_it_evaluates_on_its_training_file(finished):
    assert "so the evaluation is not held out" in " ".join(finished[2].split())


def test_what_could_not_be_scored_is_counted_shown_and_never_trained_on(finished):
    _, run, console = finished
    steps, samples = read_lines(run / "metrics.jsonl")[1:], [s for step in read_samples(run) for s in step]
    assert all(
        sum(line[f"rollout/{key}"] for line in steps) for key in ("reward_nan", "reward_error", "too_long")
    )
    assert 2 * 12 <= len(samples) < 3 * 12
    assert all(
        sample["reward"] == noisy_reward(sample["text"], str(sample["prompt_id"])) for sample in samples
    )
    reasons = {(line["prompt_id"], line["reason"]) for line in read_lines(run / "dropped.jsonl")}
    assert reasons >= {(3, "reward failed"), (5, "too long")}
    assert "on prompt 3, raised ValueError: not this one" in console
    assert "skipped so far as too long: 1 (prompt 5 has 301 tokens" in console


def test_the_run_logs_the_manuals_metrics_and_no_others(finished):
    _, run, _ = finished
    # A held-out set's own figures, as eval/SET/reward, have the names of those over all sets.
    logged = {name for line in read_lines(run / "metrics.jsonl") for name in line if name.count("/") == 1}
    switched_off = {"train/loss_scale", "train/reference_kl", "train/importance_clip_fraction"}
    switched_off |= {"train/aux_loss", "perf/mfu", "eval/pass@2", "eval/pass@4"}
    switched_off |= {"train/teacher_kl", "eval/loss", "perf/turn_seconds"}
    assert logged == {name for name in documented_metrics() if "NAME" not in name} - switched_off


def test_each_evaluation_is_of_one_version_and_draws_no_training_prompt(finished):
    _, run, _ = finished
    evaluations = [line for line in read_lines(run / "metrics.jsonl") if "eval/reward" in line]
    assert [line["step"] for line in evaluations] == [0, 2, 3]
    for line in evaluations:
        saved = read_lines(run / f"eval/step_{line['step']:06d}.jsonl")
        assert {each["version"] for each in saved} == {line["step"]}
        assert (len(saved), line["eval/prompts"], line["eval/train/too_long"]) == (17, 17, 1)
        rewards = [each["reward"] or 0 for each in saved if each["set"] == "few"]
        assert line["eval/few/reward"] == pytest.approx(sum(rewards) / 6)
    dropped = {line["prompt_id"] for line in read_lines(run / "dropped.jsonl") if line["epoch"] == 0}
    trained = dict.fromkeys(s["prompt_id"] for step in read_samples(run) for s in step if s["epoch"] == 0)
    assert list(trained) == [row for row in epoch_order(0, 0, 12) if row not in dropped]


@pytest.mark.slow
def test_the_watcher_gets_from_a_checkpoint_what_the_run_got_from_its_weights(finished, tmp_path):
    job, run, _ = finished
    with Command([MEGARL, "eval", job, "--watch"], tmp_path / "console.txt") as command:
        command.succeed()
    assert command.listening == {"127.0.0.1"}
    in_run, first = (read_lines(run / f"eval/step_00000{step}.jsonl") for step in (3, 0))
    assert read_lines(run / "evaluations/step_000003/trajectories.jsonl") == in_run
    assert [line["response"] for line in in_run] != [line["response"] for line in first]
    [result] = EvalResults(run).history()
    assert result.items() <= read_lines(run / "metrics.jsonl")[-1].items()


def test_the_report_shows_the_run(finished, tmp_path):
    _, run, _ = finished
    with Command([MEGARL, "report", run], tmp_path / "console.txt") as command:
        command.succeed()
    page = (run / "report.html").read_text()
    for title in (
        "Held-out reward: few",
        "Entropy",
        "Time by phase",
        "Expert load at step 3",
        "not scored: nan",
    ):
        assert title in page
    routes = [token for sample in read_samples(run)[-1] for token in sample["routes"]]
    load = read_lines(run / "snapshots.jsonl")[-1]["expert_load"]
    assert load[1] == [sum(expert in token[1] for token in routes) for expert in range(len(load[1]))]
