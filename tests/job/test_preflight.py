import json
import shutil
import subprocess
import sys

import pytest

from megarl.config.files import MAX_BYTES
from megarl.errors import ConfigError
from megarl.job.preflight import check_job
from tests.support.runs import MEGARL, write_job


@pytest.fixture
def job(tmp_path, moe_model):
    return write_job(tmp_path, moe_model)


def problems(job, *overrides, ranks=None):
    with pytest.raises(ConfigError) as caught:
        check_job(str(job), overrides, ranks)
    return caught.value.problems


def test_overrides_and_device_defaults_apply(job):
    checked = check_job(str(job), ["optimizer.lr=3e-6", "parallel.ep=2", "optimizer.betas=[0.8,0.9]"])
    config = checked.config
    assert (config.optimizer.lr, config.optimizer.betas, checked.ranks) == (3e-6, [0.8, 0.9], 2)
    assert (config.model.dtype, config.learner.kernels) == ("float32", "torch")
    config = check_job(str(job), ["run.device=cuda", "learner.backend=torch"]).config
    assert (config.model.dtype, config.learner.backend, config.learner.kernels) == (
        "bfloat16",
        "torch",
        "triton",
    )


def test_every_problem_is_reported_at_once(job):
    overrides = [
        "rollout.temprature=0.7",
        "learner.lr=1e-3",
        "run.steps=many",
        "parallel.ep=3",
        "data.eval=no.jsonl",
    ]
    found = "\n".join(problems(job, *overrides, "loose", ranks=2))
    for expected in (
        "rollout.temprature is not a key; did you mean rollout.temperature?",
        "learner.lr is not a key; did you mean optimizer.lr?",
        "run.steps: input should be a valid integer (got 'many')",
        "parallel.ep",
        "data.eval: cannot read no.jsonl",
        "'loose' is not of the form key=value",
    ):
        assert expected in found


def test_a_misspelt_key_causes_no_complaint_about_its_default(job):
    job.write_text(job.read_text().replace("max_new_tokens", "max_new_token"))
    assert problems(job) == ["rollout.max_new_token is not a key; did you mean rollout.max_new_tokens?"]


def test_an_empty_file_names_each_required_key(tmp_path):
    (tmp_path / "empty.yaml").touch()
    required = ["run.dir", "run.device", "model.path", "data.train", "reward.function"]
    assert problems(tmp_path / "empty.yaml") == [f"{key} is required" for key in required]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("rollout.temperature=0", "greater than 0"),
        ("rollout.group_size=true", "valid integer"),
        ("optimizer.lr=.nan", "finite"),
        ("rollout=3", "rollout should be a section"),
        ("rollout.top_k=5000", "must be at most 4096"),
        ("rollout.max_new_tokens=300", "the model's context (256)"),
        ("learner.max_tokens_per_microbatch=5", "leaves no room"),
        ("rollout.servers.ep=2", "must divide rollout.servers.tp"),
        ("rollout.servers.tp=3", "8 attention heads"),
        ("rollout.servers.args.tp-size=2", "set rollout.servers.tp instead"),
        ("reward.function=nowhere.py:f", "there is no file nowhere.py"),
        ("reward.function=json:nothing", "json defines no 'nothing'"),
        ("data.label_key=answer", "has no column 'answer', only 'label', 'prompt'; set data.label_key"),
        ("rollout.buffer=json:__name__", "is not a function or a class"),
        ("rollout.group_size=1", "an advantage compares"),
        ("run.dir=${nowhere}", "run.dir: "),
        ("model.path=${example:huge}", "there is no example 'huge'"),
        ("rollout.servers.urls=[http://127.0.0.1:1]", "$MEGARL_SERVER_ADMIN_KEY"),
        ("run.seed=[1", "cannot apply"),
        (
            "rollout.servers.args.context-len=0.005k",
            "no room for a prompt in rollout.servers.args.context_length",
        ),
        ("rollout.servers.args.dtype=half", "cannot hold the learner's float32 weights"),
        ("rollout.servers.args.max_running_requests=0", "must be at least 1"),
        ("sync.link=nccl", "nccl needs GPUs"),
    ],
)
def test_a_bad_value_is_named(job, override, expected):
    assert expected in "\n".join(problems(job, override))


@pytest.mark.parametrize("method", ["compressed-tensors", "awq", "fp8"])
def test_a_quantisation_that_cannot_be_loaded_is_refused_from_the_config_alone(job, moe_model, method):
    model = shutil.copytree(moe_model, job.parent / "quantised", ignore=shutil.ignore_patterns("model*"))
    config = json.loads((model / "config.json").read_text()) | {
        "quantization_config": {"quant_method": method}
    }
    (model / "config.json").write_text(json.dumps(config))
    assert "the only quantisation supported" in problems(job, f"model.path={model}")[0]


def test_an_evaluation_is_not_refused_for_what_only_a_learner_lacks(job):
    overrides = ["run.device=cuda", "model.dtype=float32", "megatron.attention_backend=local"]
    found = "\n".join(problems(job, *overrides))
    assert "float32 on cuda needs" in found and "local leaves no kernel" in found
    assert check_job(str(job), overrides, inputs=False, learner=False).config.model.dtype == "float32"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("run:\n\tdir: x\n", "line 2: found character '\\t' that cannot start any token (YAML is indented"),
        ("run:\n  dir:\xa0x\n  device: cpu\n", "(line 2 has a no-break space"),
        ("run: {}\nrun: {}\n", "duplicate key run"),
        ("- a\n", "must hold sections"),
        ("7\n", "must hold sections"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("#" * (MAX_BYTES + 1), "larger than"),
    ],
    ids=["tab", "no-break space", "duplicate", "list", "number", "deep", "large"],
)
def test_a_malformed_file_is_explained(tmp_path, text, expected):
    (tmp_path / "bad.yaml").write_text(text)
    assert expected in problems(tmp_path / "bad.yaml")[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(job, encoding):
    expected = check_job(str(job), []).config
    job.write_bytes(job.read_text().replace("\n", "\r\n").encode(encoding))
    assert check_job(str(job), []).config == expected


def test_a_config_inherits_from_its_base(job):
    (job.parent / "heir.yaml").write_text("base: job.yaml\nrollout: {group_size: 5}\nslurm: {time: 4:00:00}")
    config = check_job(str(job.parent / "heir.yaml"), []).config
    assert (config.rollout.group_size, config.rollout.max_new_tokens, config.slurm.time) == (5, 6, "4:00:00")
    assert check_job(str(job), ["slurm.time=10:30"]).config.slurm.time == "10:30"
    assert check_job(str(job), ["run.dir=try #2"]).config.run.dir == "try #2"
    job.write_text("base: heir.yaml")
    assert "is its own base" in problems(job)[0]


def test_the_command_reports_problems_without_a_traceback_or_a_run_folder(job):
    done = subprocess.run([MEGARL, "train", job, "rollout.groupsize=2"], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == (
        "error: the config has a problem:\n"
        "  - rollout.groupsize is not a key; did you mean rollout.group_size?\n"
    )
    assert not (job.parent / "run").exists()


def test_help_and_the_checks_import_no_torch():
    script = "import sys, megarl.cli, megarl.job.preflight, megarl.job.rank; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
