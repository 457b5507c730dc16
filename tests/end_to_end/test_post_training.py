"""Whole runs with truncated sampling, a rollout function, distillation and SFT, alone and together."""

import json
import shutil
from itertools import chain

import pytest
import torch

from megarl.errors import ConfigError
from megarl.job.preflight import check_job
from tests.end_to_end import oracle
from tests.end_to_end.test_parity import ADAM, assert_parity
from tests.end_to_end.test_parity import job as job
from tests.end_to_end.test_recipes import held_out
from tests.end_to_end.test_recovery import trained
from tests.sampling.test_demonstrations import QWEN3_LIKE
from tests.support.models import make_model
from tests.support.runs import MEGARL, ROOT, Command, megarl_train, read_lines, read_samples, train, write_job

pytestmark = pytest.mark.engines

FUNCTION = "rollout.function=tests.support.rollouts:with_a_tool"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, moe_model):
    size = json.loads((moe_model / "config.json").read_text())["vocab_size"]
    return make_model("llama", tmp_path_factory.mktemp("teacher"), seed=1, vocab_size=size)


@pytest.mark.parametrize(
    ("layout", "sampling"),
    [
        ("parallel.tp=2", {"top_p": 0.8}),
        pytest.param("parallel.pp=2 parallel.cp=2", {"top_k": 7}, marks=slow),
        pytest.param("parallel.ep=2", {}, marks=slow),
    ],
)
def test_a_function_that_is_distilled_gives_transformers_update(job, moe_model, teacher, layout, sampling):
    overrides = [f"rollout.{key}={value}" for key, value in sampling.items()]
    overrides += [FUNCTION, "algorithm.loss=tests.support.rollouts:ppo_by_turn", *layout.split()]
    lines = train(job, *overrides, f"teacher.path={teacher}", "algorithm.distill_coef=0.3")
    assert_parity(job, moe_model, teacher=oracle.load(teacher), distill_coef=0.3, **sampling)
    assert all(line["train/teacher_kl"] > 0 and 0 < line["train/loss/turn"] < 1 for line in lines)
    for sample in read_samples(job.parent / "run")[0]:
        assert "10001" in "".join(map(str, sample["loss_mask"]))  # the tool's three tokens


@slow
@pytest.mark.parametrize(
    ("layout", "sampling"),
    [("parallel.tp=2", {"top_k": 7}), ("parallel.pp=2 parallel.ep=2", {"top_p": 0.8})],
)
def test_truncated_sampling_gives_transformers_update(job, moe_model, layout, sampling):
    train(job, *(f"rollout.{key}={value}" for key, value in sampling.items()), *layout.split())
    assert_parity(job, moe_model, **sampling)


@slow
@pytest.mark.parametrize("pause", ["abort", "in_place"])
def test_kept_sets_survive_syncs_and_a_resume(tmp_path, moe_model, pause):
    rollout = {"top_p": 0.9, "max_new_tokens": 200, "max_staleness": 2, "prompts_per_step": 2}
    sections = {"rollout": rollout, "optimizer": {"lr": 0.0}, "sync": {"pause": pause}}
    job = write_job(tmp_path, moe_model, run={"steps": 1000}, **sections)
    run = tmp_path / "run"
    with megarl_train(job) as command:
        command.until(lambda: len(read_lines(run / "metrics.jsonl")) >= 5)
        (run / "STOP").touch()
        command.succeed()
    (run / "STOP").unlink(missing_ok=True)
    lines = train(job, f"run.steps={len(read_lines(run / 'metrics.jsonl')) + 5}")
    assert max(line["train/logprob_gap_max"] for line in lines) < 1e-4
    versions = (
        torch.tensor(s["versions"])[torch.tensor(s["loss_mask"]) > 0] for s in chain(*read_samples(run))
    )
    assert any(each.min() < each.max() for each in versions)


@slow
def test_all_features_at_once_resume_exactly(tmp_path, moe_model, teacher):
    rollout = {"top_p": 0.9, "top_k": 20, "stop": ["3"], "function": FUNCTION.split("=")[1]}
    sections = {
        "rollout": rollout,
        "teacher": {"path": str(teacher)},
        "algorithm": {"distill_coef": 0.5, "kl_coef": 0.1},
        "lora": {"rank": 2},
        "cluster": {"colocate": True},
        "sync": {"pause": "in_place"},
        "run": {"steps": 4},
    }
    whole, resumed = (write_job(tmp_path / name, moe_model, **sections) for name in "ab")
    train(whole)
    train(resumed, "run.steps=2")
    assert max(line["train/fresh_gap_max"] for line in train(resumed)) < 1e-4
    assert trained(tmp_path / "a/run") == trained(tmp_path / "b/run")
    assert oracle.difference(*(oracle.load(tmp_path / name / "run/hf") for name in "ab")) < 1e-6


@slow
def test_each_source_has_its_own_teacher_and_no_reward_is_needed(tmp_path, moe_model, teacher):
    sources = {"a": {"path": str(teacher)}, "b": {"path": str(moe_model)}}
    sections = {"teacher": {"by_source": sources}, "algorithm": {"distill_coef": 1.0}}
    job = write_job(tmp_path, moe_model, reward={"function": None}, rollout={"group_size": 1}, **sections)
    rows = [{"prompt": f"{n}=", "data_source": "ab"[n % 2]} for n in range(8)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train(job)
    models = [oracle.load(teacher), oracle.load(moe_model)]
    for sample in chain(*read_samples(tmp_path / "run")):
        expected, _ = oracle.logprobs_of(models[int(sample["prompt_id"]) % 2], sample["tokens"], 1.0)
        assert sample["values"]["teacher_logprob"][2:] == pytest.approx(expected[1:].tolist(), abs=1e-4)
        assert sample["advantage"] == 0


@slow
def test_a_function_that_raises_or_hangs_is_reported_with_its_row(job):
    arguments = [
        "rollout.function=tests.support.rollouts:troubled",
        "rollout.episode_timeout=5",
        "run.steps=3",
    ]
    with megarl_train(job, *arguments, "reward.failure_score=null") as command:
        command.succeed()
    details = {line["detail"] for line in read_lines(job.parent / "run/dropped.jsonl")}
    assert any("line 2" in each and "in troubled" in each and "no such tool" in each for each in details), (
        details
    )
    assert any("line 3" in each and "episode_timeout" in each for each in details)
    assert "no such tool" in command.output


@pytest.fixture
def sft_job(tmp_path, moe_model):
    model = shutil.copytree(moe_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(QWEN3_LIKE)
    sections = {"algorithm": {"loss": "sft"}, "optimizer": ADAM | {"clip_grad": 100.0}}
    data = {"eval": str(tmp_path / "train.jsonl")}
    job = write_job(tmp_path, model, reward={"function": None}, data=data, **sections)
    roles = ["user", "assistant"] * 2
    conversations = [[f"{n}", f"T{n}T{n * 7}", "a" * n, f"TbT{n * 13}"][: 2 + n % 2 * 2] for n in range(1, 9)]
    rows = [
        {"prompt": [{"role": r, "content": c} for r, c in zip(roles, each, strict=False)]}
        for each in conversations
    ]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return job


@pytest.mark.parametrize("layout", ["parallel.pp=2", pytest.param("parallel.tp=2 parallel.cp=2", marks=slow)])
def test_sft_gives_transformers_update_and_starts_no_server(sft_job, moe_model, layout):
    first, *lines = train(sft_job, *layout.split(), "eval.every.steps=2")
    run = sft_job.parent / "run"
    samples, start = read_samples(run), oracle.load(moe_model)
    expected, norms = oracle.train(moe_model, samples, sft=True, clip_grad=100.0, **ADAM)
    assert [line["train/grad_norm"] for line in lines] == pytest.approx(norms, rel=1e-4)
    assert oracle.difference(expected, oracle.load(run / "hf")) < 1e-4 * oracle.difference(expected, start)
    assert not list((run / "logs").glob("server*"))
    assert sum(line["train/computed_tokens"] for line in lines) < sum(
        line["rollout/tokens"] for line in lines
    )
    for line, model in ((first, start), (lines[-1], expected)):  # two steps are one epoch
        assert line["eval/loss"] == pytest.approx(
            oracle.cross_entropy(model, chain(*samples)).item(), abs=1e-4
        )


@slow
def test_sft_with_lora_and_a_colocated_evaluation_resumes_exactly(tmp_path, moe_model):
    sections = {
        "algorithm": {"loss": "sft"},
        "lora": {"rank": 2},
        "parallel": {"ep": 2},
        "cluster": {"colocate": True},
        "sync": {"pause": "in_place"},
        "rollout": {"top_p": 0.9, "stop": ["3"]},
        "run": {"steps": 4},
        "eval": {"every": {"steps": 2}},
        "data": {"eval": str(tmp_path / "a/train.jsonl")},
    }
    whole, resumed = (write_job(tmp_path / name, moe_model, **sections) for name in "ab")
    train(resumed, "run.steps=2")
    for each in (whole, resumed):
        assert {"eval/loss", "eval/reward"} <= train(each)[-1].keys()
    assert oracle.difference(*(oracle.load(tmp_path / name / "run/hf") for name in "ab")) == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"algorithm.loss=sft {FUNCTION}", "sft samples nothing, so it cannot have rollout.function"),
        ("algorithm.loss=sft teacher.urls=[http://127.0.0.1:1]", "cannot have teacher"),
        (f"agent.function=json:loads {FUNCTION}", "two kinds of rollout"),
        ("agent.function=json:loads rollout.stop=[x]", "rollout.stop does not apply to an agent"),
        ("algorithm.distill_coef=1", "needs teacher.path"),
        ("rollout.top_k=1", "greedy"),
    ],
)
def test_what_cannot_be_combined_is_refused_by_name(job, overrides, message):
    with pytest.raises(ConfigError, match=message):
        check_job(str(job), overrides.split(), inputs=False)


def test_a_teacher_with_another_vocabulary_is_refused(job, teacher, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace('"7":', '"é":'))
    with pytest.raises(ConfigError, match="its vocabulary is not the student's, in which token 10 is '7'"):
        check_job(str(job), [f"teacher.path={other}"])


@slow
@pytest.mark.timeout(3600)
def test_the_documented_walk_ends_in_a_student_that_has_learnt(tmp_path):
    page = (ROOT / "docs/post-training.md").read_text().replace("\\\n", "")
    commands = [line.split()[1:] for line in page.splitlines() if line.startswith("megarl train tiny")]
    assert len(commands) == 3
    for arguments in commands:
        with Command([MEGARL, *arguments], tmp_path / "console.txt") as command:
            command.succeed()
    rewards, steps = held_out(tmp_path / "runs/student"), read_lines(tmp_path / "runs/student/metrics.jsonl")
    print(
        held_out(tmp_path / "runs/teacher"),
        rewards,
        steps[1]["train/teacher_kl"],
        steps[-1]["train/teacher_kl"],
    )
    assert rewards[0] < 0.2
    assert rewards[-1] >= 0.9
    assert steps[-1]["train/teacher_kl"] < steps[1]["train/teacher_kl"] / 4
