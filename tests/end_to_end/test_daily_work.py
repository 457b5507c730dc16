"""A job as a user of verl would port it: the reward's parts, held-out sets, exports and a branch."""

import json
import shutil
import statistics
from itertools import chain

import pytest
import torch
import yaml

import megarl
from megarl.errors import ConfigError, MegarlError
from megarl.monitor.report.page import write_report
from tests.end_to_end import oracle
from tests.end_to_end.test_recovery import FAULTS, steps_done, trained
from tests.support.runs import SEARCH_PATH, megarl_train, read_lines, read_samples, train, write_job
from tests.support.servers import post, running_server

pytestmark = pytest.mark.engines

REWARDS = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None, *, modulus):
    right = data_source == "easy" or sum(map(ord, solution_str)) % modulus == 0
    return {"score": float(right), "acc": right, "pred": solution_str}

def brevity(response, data_source):
    return 0.0 if data_source == "easy" else -len(response) / 10
"""


def port(folder, model):
    few = {"path": str(folder / "train.jsonl"), "samples": 4, "max_new_tokens": 4}
    functions = {f"{folder}/r.py:compute_score": 1.0, f"{folder}/r.py:brevity": 0.1}
    job = write_job(
        folder,
        model,
        run={"epochs": 2},
        data={"eval": {"few": few, "many": few["path"]}},
        reward={"function": functions, "kwargs": {"modulus": 3}},
        rollout={"group_size": 6},
        algorithm={"kl_coef": 0.001},
        optimizer={"lr": 0.01, "warmup_steps": 4},
        filter={"equal_rewards": True},
        eval={"every": {"steps": 2}, "pass_key": "acc", "temperature": 1.0},  # greedy would not repeat
        checkpoint={"every": {"steps": 2}, "keep": 9},
        export={"every": {"steps": 1}, "keep": 2, "best": "eval/few/reward"},
        monitor={"dump_routes": False},
    )
    rows = [
        {"prompt": f"{n}=", "label": str(n), "data_source": "hard" if n % 3 else "easy"} for n in range(12)
    ]
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "r.py").write_text(REWARDS)
    return job


@pytest.fixture(scope="module")
def run(tmp_path_factory, moe_model):
    return megarl.run(yaml.safe_load(port(tmp_path_factory.mktemp("port"), moe_model).read_text()))


def test_the_rewards_parts_and_sources_are_metrics(run):
    steps, drops = read_lines(run / "metrics.jsonl")[1:], read_lines(run / "dropped.jsonl")
    assert len(steps) == 6  # two epochs of 12 prompts, by fours
    for line, samples in zip(steps, read_samples(run), strict=True):
        for name in ("acc", "brevity", "compute_score"):
            assert line[f"rollout/score/{name}"] == pytest.approx(
                statistics.mean(s["scores"][name] for s in samples)
            )
        dropped = [float(x["detail"].split()[-1]) for x in drops if x["step"] == line["step"]]
        means = [line["rollout/reward"]] * 4 + dropped
        assert line["rollout/unfiltered_reward"] == pytest.approx(statistics.mean(means))
        assert line["rollout/all_right"] == dropped.count(1) / len(means)
        assert line["rollout/all_wrong"] == (len(dropped) - dropped.count(1)) / len(means)
        hard = [mean for mean in means if mean != 1]
        assert line["rollout/source/hard/reward"] == pytest.approx(statistics.mean(hard))
    assert {line.get("rollout/source/easy/reward", 1) for line in steps} == {1}
    assert any(line["rollout/all_right"] for line in steps)


def test_each_held_out_set_has_its_own_sampling_and_one_part_decides_what_passes(run):
    last, saved = read_lines(run / "metrics.jsonl")[-1], read_lines(run / "eval/step_000006.jsonl")
    assert [sum(line["set"] == name for line in saved) for name in ("few", "many")] == [48, 12]
    assert last["eval/few/response_tokens"] <= 4 < last["eval/many/response_tokens"]
    assert last["eval/few/pass@1"] == pytest.approx(last["eval/few/score/acc"])
    assert last["eval/few/pass@1"] > statistics.mean(x["reward"] >= 1 for x in saved if x["set"] == "few")
    assert ("eval/few/pass@4" in last, "eval/many/pass@4" in last) == (True, False)


def test_the_folder_has_readable_samples_the_console_and_the_version(run):
    for sample in chain(*read_samples(run)):
        assert (sample["prompt"], sample["routes"]) == (f"{sample['label']}=", None)
    console = (run / "logs/console.log").read_text()
    assert all(
        word in console for word in (f"megarl {megarl.__version__}", "step 6/6", "length", "cut", "entropy")
    )
    assert json.loads((run / "run.json").read_text())["version"] == megarl.__version__


def assert_best_is_kept(run):
    lines = [line for line in read_lines(run / "metrics.jsonl") if "eval/few/reward" in line]
    best = max(lines, key=lambda line: line["eval/few/reward"])
    record = json.loads((run / "exports/best/export.json").read_text())
    assert record == {key: best[key] for key in ("step", "eval/few/reward")}


def test_the_latest_exports_and_the_best_are_kept(run):
    assert sorted(path.name for path in (run / "exports").iterdir()) == ["best", "step_000005", "step_000006"]
    final = oracle.load(run / "hf")
    assert oracle.difference(oracle.load(run / "exports/step_000006"), final) == 0
    assert oracle.difference(oracle.load(run / "exports/step_000005"), final) > 0
    assert_best_is_kept(run)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["best", "step_000005"])
def test_sglang_loads_an_export(run, tmp_path, name):
    with running_server(export := run / "exports" / name, tmp_path) as (_, server):
        post(server, "update_weights_from_disk", model_path=str(export), load_format="auto")
        request = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
        [(logprob, token, _)] = post(server, "generate", **request)["meta_info"]["output_token_logprobs"]
    with torch.no_grad():
        expected = oracle.logprobs_of(oracle.load(export), [5, 6, 7, token], 1.0)[0][-1]
    assert logprob == pytest.approx(float(expected), abs=1e-4)


@pytest.mark.slow
def test_a_branch_goes_on_as_its_parent_did_and_the_report_compares_them(run, tmp_path):
    changes = {"run.dir": tmp_path / "branch", "run.branch_from": run / "checkpoints/step_000004"}
    branch = megarl.run(run.parent / "job.yaml", changes | {"export.keep": 1})
    ours, theirs = read_lines(branch / "metrics.jsonl"), read_lines(run / "metrics.jsonl")[5:]
    for key in ("step", "train/lr", "train/reference_kl", "rollout/reward"):
        assert [line[key] for line in ours] == pytest.approx([line[key] for line in theirs])
    assert oracle.difference(oracle.load(branch / "hf"), oracle.load(run / "hf")) < 1e-6
    write_report([run, branch], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    for text in ("<td>export.keep<", "Score acc", "Learning rate", "KL to the reference", "before filtering"):
        assert text in page
    assert "<td>optimizer.lr<" not in page


@pytest.mark.slow
def test_a_kill_in_an_export_leaves_no_half_model_and_the_best_survives(run, tmp_path, moe_model):
    job, killed, trap = port(tmp_path, moe_model), tmp_path / "run", tmp_path / "trap"
    traps = {"PYTHONPATH": f"{FAULTS.with_name('traps')}:{SEARCH_PATH}", "MEGARL_TEST_TRAP": str(trap)}
    with megarl_train(job, **traps) as command:
        command.until(lambda: steps_done(killed) >= 3, every=0.005)
        trap.write_text("kill learner-exporting")
        assert command.wait() == 1
    assert list(killed.glob("exports/*.partial"))
    for export in killed.glob("exports/*"):
        assert export.suffix or oracle.load(export)
    train(job)
    assert trained(killed) == trained(run)
    assert not list(killed.glob("exports/*.*"))
    assert_best_is_kept(killed)


def test_a_run_from_python_raises_what_the_command_would_print(tmp_path, moe_model):
    job = write_job(tmp_path, moe_model)
    with pytest.raises(ConfigError, match=r"megarl calls that rollout\.group_size"):
        megarl.run(job, ["n_samples_per_prompt=4"])
    shutil.move(tmp_path / "train.jsonl", tmp_path / "moved.jsonl")
    with pytest.raises(MegarlError, match=r"train\.jsonl"):
        megarl.run(job)
