"""FP8 servers: the codes that ranks make of their shards, whole runs, and what is refused."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megarl.cli.convert import convert
from megarl.errors import ConfigError
from megarl.examples.models import save_model
from megarl.job.plan import make_plan
from megarl.job.preflight import check_job
from tests.end_to_end import oracle
from tests.end_to_end.test_recipes import held_out
from tests.learner.cases import make_config
from tests.support.models import make_model
from tests.support.ranks import run_ranks
from tests.support.recipes import recipe_overrides
from tests.support.runs import MEGARL, SEARCH_PATH, Command, megarl_train, read_samples, train, write_job
from tests.weights.fp8 import (
    HEADS,
    WIDE,
    have_whole_tensors_codes,
    quantised,
    quantised_names,
    served_boxes,
    wide_model,
)

slow = pytest.mark.slow
FP8 = "rollout.servers.quantization=fp8"


@pytest.mark.engines
@pytest.mark.parametrize("agree", [True, False])
@pytest.mark.parametrize(("family", "parallel"), [("deepseek_v3", {"tp": 2}), ("qwen3_5_moe", {"etp": 2})])
def test_shards_that_cut_blocks_give_the_codes_of_the_whole_tensor(tmp_path, family, parallel, agree):
    folder = wide_model(family, tmp_path)
    boxes = run_ranks(2, served_boxes, make_config(folder, parallel=parallel), agree)
    assert have_whole_tensors_codes(folder, boxes) == agree


@pytest.mark.engines
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("deepseek_v3", "parallel.tp=2 sync.delta=true sync.pause=in_place"),
        pytest.param("qwen3_moe", "parallel.etp=2 rollout.servers.tp=2", marks=slow),
        pytest.param("qwen3_moe", "lora.rank=4 cluster.colocate=true", marks=slow),
        pytest.param("glm4_moe", "parallel.pp=2 rollout.servers.count=2", marks=slow),
        pytest.param("qwen3_5_moe", "parallel.tp=2 parallel.etp=2", marks=slow),
        pytest.param("qwen3", "parallel.tp=2 lora.rank=4 lora.targets=[down_proj]", marks=slow),
    ],
)
def test_a_server_is_transformers_on_the_dequantised_weights(tmp_path, family, overrides):
    """The checkpoint of step 3 has the weights that sampled step 4."""
    folder = wide_model(family, tmp_path / "model")
    job = write_job(tmp_path, folder, run={"steps": 4}, checkpoint={"every": {"steps": 3}})
    if "lora" in overrides:  # its checkpoints have no merged weights
        train(job, FP8, *overrides.split(), "run.steps=3")
        trained = shutil.copytree(tmp_path / "run/hf", tmp_path / "trained")
    train(job, FP8, *overrides.split())
    if "lora" not in overrides:
        convert(str(tmp_path / "run/checkpoints/step_000003"), trained := tmp_path / "trained")
    weights = load_file(trained / "model.safetensors")
    assert oracle.difference(oracle.load(trained), oracle.load(folder)) > 1e-4
    for name in quantised_names(folder, tp=1 + ("servers.tp" in overrides)):
        codes, scales = quantised(weights[name])
        rows, columns = codes.shape[-2:]
        weights[name] = (
            codes * scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]
        )
    save_file(weights, trained / "model.safetensors", {"format": "pt"})
    model, gaps = oracle.load(trained), []
    for sample in read_samples(tmp_path / "run")[3]:
        logprobs = oracle.logprobs_of(model, sample["tokens"], 1.0)[0] - torch.tensor(sample["logprobs"][1:])
        gaps.append(logprobs[torch.tensor(sample["loss_mask"][1:]) > 0].abs().max().item())
    print(f"{family}: gap {max(gaps):.1e}")
    assert max(gaps) < 1e-4


@slow
@pytest.mark.engines
def test_a_run_whose_ranks_disagree_on_a_scale_is_stopped(tmp_path):
    job = write_job(tmp_path, wide_model("qwen3_moe", tmp_path / "model"), parallel={"etp": 2})
    (tmp_path / "fault.py").write_text(
        "from megarl.weights.quantise import Quantiser\nfrom megarl.algorithms.losses import LOSSES\n"
        "Quantiser._agree = lambda *_: None\nloss = LOSSES['grpo']\n"
    )
    with megarl_train(
        job, FP8, "algorithm.loss=fault:loss", PYTHONPATH=f"{tmp_path}:{SEARCH_PATH}"
    ) as command:
        assert command.wait() == 1
    assert "cannot take the learner's weights: dequantised, its model.layers." in command.output


@slow
@pytest.mark.engines
@pytest.mark.timeout(3600)
def test_the_tiny_task_learns_with_activations_rounded_as_on_a_gpu(tmp_path):
    save_model(tmp_path / "model", "=0123456789", hidden_size=128, moe_intermediate_size=128, head_dim=64)
    settings = ["model.path=model", FP8, "algorithm.proximal=learner", "algorithm.importance.mode=truncate"]
    settings += ["optimizer.lr=1e-3", "optimizer.min_lr=1e-3", "run.steps=160"]  # for a model twice as wide
    # With stale rollouts and less entropy, it stops exploring at a reward of about 0.75.
    settings += ["rollout.max_staleness=0", "algorithm.entropy_coef=0.15"]
    arguments = [MEGARL, "train", "tiny", *settings, "parallel.ep=1", "cluster.threads=1"]
    with Command(arguments, tmp_path / "console.txt", MEGARL_FP8_ACTIVATIONS="1") as command:
        command.succeed()
    print(rewards := held_out(tmp_path / "runs/tiny"))
    assert rewards[0] < 0.2
    assert rewards[-1] >= 0.9


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "qwen3-235b-a22b", "glm-4.5-air", "deepseek-v3"])
def test_a_recipe_syncs_half_the_bytes(tmp_path, name):
    overrides = recipe_overrides(name, tmp_path, None) + ["rollout.servers.ep=8"] * (name == "glm-4.5-air")
    fp8, bf16 = (
        make_plan(name, [*overrides, f"rollout.servers.quantization={x}"])[0] for x in ("fp8", "null")
    )
    print(f"{name}: {fp8.sync_bytes / bf16.sync_bytes:.1%}")
    assert fp8.errors == []
    assert fp8.server_tokens > bf16.server_tokens
    assert fp8.sync_bytes <= 0.52 * bf16.sync_bytes


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("qwen3-30b-a3b", "sync.transport=disk", "disk cannot carry FP8; use sharded"),
        ("qwen3-30b-a3b", "sync.transport=broadcast", "broadcast cannot carry FP8"),
        ("glm-4.5-air", "rollout.servers.ep=1", "176 wide, which is no multiple of 32; raise its ep"),
        ("gpt-oss-20b", "run.seed=0", "2880 wide, which is no multiple of 128"),
        ("nemotron-3-nano", "run.seed=0", "Mamba in FP8"),
    ],
)
def test_what_cannot_be_fp8_is_refused_with_its_remedy(tmp_path, name, override, message):
    with pytest.raises(ConfigError, match=message):
        check_job(name, [*recipe_overrides(name, tmp_path, None), FP8, override])


def test_llama_is_refused_since_sglang_would_not_load_its_scales(tmp_path):
    job = write_job(tmp_path, make_model("llama", tmp_path / "model", **WIDE | HEADS))
    with pytest.raises(ConfigError, match="quantization must be null for llama"):
        check_job(str(job), [FP8])
