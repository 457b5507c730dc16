"""The shipped recipes learn."""

import re
import sys

import pytest

from tests.end_to_end import oracle
from tests.support.models import make_model
from tests.support.recipes import NAMES, SHAPES, recipe_overrides
from tests.support.runs import MEGARL, ROOT, Command, read_lines

pytestmark = pytest.mark.engines

SMALL = """
    run.device=cpu run.steps=2 parallel.tp=1 parallel.pp=1 parallel.cp=1 parallel.ep=1 cluster.learner_ranks=1
    rollout.prompts_per_step=2 rollout.max_new_tokens=8 rollout.workers=1 rollout.max_staleness=0
    reward.function=tests.support.rewards:noisy_reward optimizer.lr=1e-3 cluster.threads=1
    rollout.servers.count=1 rollout.servers.tp=1 rollout.servers.ep=1 rollout.servers.nodes=1
    learner.dispatcher=alltoall rollout.servers.args.attn_dp_size=null rollout.servers.quantization=null
"""


def rehearsed(recipe):
    """The command that trains a recipe on a GPU's back end, over the stand-ins of tests/rehearsal."""
    return [
        sys.executable,
        "-m",
        "tests.rehearsal.cli",
        "train",
        recipe,
        "learner.backend=transformer_engine",
    ]


def held_out(run):
    return [line["eval/reward"] for line in read_lines(run / "metrics.jsonl") if "eval/reward" in line]


@pytest.mark.timeout(1800)
def test_the_quickstart_learns(tmp_path):
    arguments = [MEGARL, "train", ROOT / "configs/tiny.yaml"]
    with Command(arguments, tmp_path / "console.txt") as command:
        command.succeed()
    run = tmp_path / "runs/tiny"
    rewards, steps = held_out(run), read_lines(run / "metrics.jsonl")[1:]
    assert rewards[0] < 0.2
    assert rewards[-1] >= 0.9
    assert max(line["rollout/staleness_max"] for line in steps) == 1
    assert sum(line["rollout/overlapped_tokens"] for line in steps) > 0
    assert oracle.load(run / "hf").config.model_type == "qwen3_moe"

    assert command.listening == {"127.0.0.1"}
    ours = ("Training ", "  ", "step ", "held-out ", "Trained ", "The model ")
    assert all(line.startswith(ours) for line in command.output.splitlines()), command.output
    assert command.output.endswith(f"{rewards[0]:.3f} to {rewards[-1]:.3f}.\nThe model is in {run / 'hf'}\n")
    for file in (run / "config.yaml", *(run / "logs").iterdir()):
        assert not re.search(r"\b[0-9a-f]{64}\b", file.read_text(errors="replace")), f"a key is in {file}"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name != "deepseek-v3"))
        for name in NAMES
        if not name.startswith(("tiny", "agent"))
    ],
)
def test_every_other_recipe_trains_when_made_small(tmp_path, name):
    family = SHAPES[name][0] if name in SHAPES else {"smollm2": "llama", "granite": "granitemoe"}[name]
    model = make_model(family, tmp_path / "small")
    overrides = [*recipe_overrides(name, tmp_path, model), f"model.path={model}", *SMALL.split()]
    arguments = [*rehearsed(name), *overrides] if name in SHAPES else [MEGARL, "train", name, *overrides]
    with Command(arguments, tmp_path / "console.txt") as command:
        command.succeed()
    steps = read_lines(tmp_path / "runs" / name / "metrics.jsonl")
    assert [(s["train/logprob_gap_max"] < 1e-4, s["train/grad_norm"] > 0) for s in steps] == [
        (True, True)
    ] * 2


@pytest.mark.slow
def test_the_example_of_a_rollout_function_learns(tmp_path):
    with Command([MEGARL, "train", "tiny-function"], tmp_path / "console.txt") as command:
        command.succeed()
    rewards = held_out(tmp_path / "runs/tiny-function")
    assert rewards[0] < 0.3
    assert rewards[-1] >= 0.9


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_smollm2_learns(tmp_path):
    with Command([MEGARL, "train", "smollm2"], tmp_path / "console.txt", HF_HUB_OFFLINE="0") as command:
        command.succeed()
    rewards = held_out(tmp_path / "runs/smollm2")
    assert rewards[0] < 0.3
    assert rewards[-1] >= 0.9


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", ["smollm2", "tiny"])
def test_a_recipe_learns_on_the_transformer_engine_back_end(tmp_path, name):
    with Command(rehearsed(name), tmp_path / "console.txt", HF_HUB_OFFLINE="0") as command:
        command.succeed()
    rewards = held_out(tmp_path / "runs" / name)
    assert rewards[0] < 0.2
    assert rewards[-1] >= 0.9
    assert ("routes replayed" in command.output) == (name == "tiny")


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_tiny_task_learns_on_a_qwen3_5_moe(tmp_path):
    sizes = {"vocab_size": 13, "num_hidden_layers": 2, "initializer_range": 0.02, "hidden_size": 64}
    model = make_model(
        "qwen3_5_moe", tmp_path / "model", **sizes, layer_types=["linear_attention", "full_attention"]
    )
    with Command(
        [MEGARL, "train", "tiny", f"model.path={model}", "parallel.ep=1"], tmp_path / "out.txt"
    ) as command:
        command.succeed()
    print(rewards := held_out(tmp_path / "runs/tiny"))
    assert rewards[0] < 0.2
    assert rewards[-1] >= 0.9


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_quickstart_learns_with_syncs_under_running_requests(tmp_path):
    with Command([MEGARL, "train", "tiny", "sync.pause=in_place"], tmp_path / "console.txt") as command:
        command.succeed()
    print(rewards := held_out(tmp_path / "runs/tiny"))
    assert rewards[-1] >= 0.9
