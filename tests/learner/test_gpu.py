"""The learner on real GPUs. Ranks share one if need be. A case that needs a missing package is skipped."""

import importlib.util
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from megarl.models import read_architecture
from megarl.models.parallel import fewest_ranks
from megarl.records import Resident
from tests.learner import test_lora
from tests.learner.cases import (
    GENTLE,
    Job,
    assemble,
    change,
    make_batches,
    make_config,
    make_learner,
    run,
    snapshot,
    stored,
    worst,
)
from tests.learner.test_checkpoint_memory import SHAPES, measure
from tests.learner.test_gradients import EVERYTHING, check
from tests.support.models import FAMILIES
from tests.support.ranks import run_ranks
from tests.weights import fp8

pytestmark = [pytest.mark.gpu, pytest.mark.engines]

# Sizes that the fused kernels take.
ALIGNED = {"hidden_size": 256, "intermediate_size": 128, "initializer_range": 0.03}
LATENT = {
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
}
SIZES = {
    "qwen3_moe": ALIGNED | {"head_dim": 64, "moe_intermediate_size": 64},
    "deepseek_v3": ALIGNED | LATENT | {"moe_intermediate_size": 64},
    "granitemoe": ALIGNED,
    "gpt_oss": {"swiglu_limit": 7.0},  # bfloat16's rounding would carry values across a tight clamp
    "minimax_m2": {"partial_rotary_factor": 0.5},  # before 5.19, transformers ignores `rotary_dim`
}


BACKENDS = pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [("torch", "float32", 1e-4), ("torch", "bfloat16", 0.15), ("transformer_engine", "bfloat16", 0.15)],
)


def need(*packages):
    for package in packages:
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")


def on_gpu(backend, dtype, **learner):
    need(backend)
    learner |= {"backend": backend, "kernels": "triton"}
    return {"run": {"device": "cuda", "steps": 4}, "model": {"dtype": dtype}, "learner": learner}


@pytest.mark.parametrize("family", FAMILIES)
@BACKENDS
def test_each_familys_gradient_matches_transformers(model, family, backend, dtype, tolerance):
    folder, sections = model(family, **SIZES.get(family, {})), on_gpu(backend, dtype)
    need(*(each.module for block in read_architecture(folder).distinct_blocks for each in block.gpu_packages))
    check(folder, tolerance=tolerance, data={"noise": 0.0}, **sections)


@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        *(("qwen3_moe", {key: 2}) for key in ("tp", "pp", "ep", "cp", "etp")),
        ("deepseek_v3", {"tp": 2, "cp": 2, "ep": 4}),
        ("granitemoe", {"pp": 2, "vpp": 2}),  # with tied embeddings
    ],
    ids=str,
)
@BACKENDS
def test_the_gradient_over_nccl(model, family, parallel, backend, dtype, tolerance):
    folder, sections = model(family, **SIZES[family]), on_gpu(backend, dtype, overlap_grad_reduce=True)
    check(folder, tolerance=tolerance, data={"noise": 0.0}, parallel=parallel, **sections)


def test_float16_with_a_loss_scale(model):
    sections = on_gpu("torch", "float16") | {"optimizer": {"loss_scale": {"initial": 1024.0}}}
    check(model("qwen3_moe", **SIZES["qwen3_moe"]), tolerance=0.02, data={"noise": 0.0}, **sections)


def test_loras_gradient_matches_pefts(model, tmp_path):
    need("peft")
    test_lora.check(model("qwen3_moe"), tmp_path, parallel={"tp": 2}, **on_gpu("torch", "float32"))


@BACKENDS
def test_recomputation_and_overlap_keep_the_gradient(model, backend, dtype, tolerance):
    overlap = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 20_000}
    sections = on_gpu(backend, dtype, recompute=True, **overlap)
    folder = model("deepseek_v3", **SIZES["deepseek_v3"])
    check(folder, tolerance=tolerance, data={"noise": 0.0}, algorithm=EVERYTHING, **sections)


@BACKENDS
def test_the_gradient_without_shared_prefixes(model, backend, dtype, tolerance):
    sections = on_gpu(backend, dtype, share_prefixes=False)
    check(model("qwen3_moe", **SIZES["qwen3_moe"]), tolerance=tolerance, data={"noise": 0.0}, **sections)


def test_deepep_keeps_the_gradient(model):
    need("deep_ep")
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    sections = on_gpu("transformer_engine", "bfloat16", dispatcher="deepep")
    folder = model("qwen3_moe", **SIZES["qwen3_moe"])
    check(folder, tolerance=0.15, data={"noise": 0.0}, parallel={"ep": 2}, **sections)


def test_an_offloaded_optimizer_takes_the_same_step(model):
    sections = on_gpu("transformer_engine", "bfloat16") | {"optimizer": {"offload": True}}
    check(model("qwen3_moe", **SIZES["qwen3_moe"]), tolerance=0.15, data={"noise": 0.0}, **sections)


def test_two_steps_equal_those_on_a_cpu(model):
    folder = model("qwen3_moe", **SIZES["qwen3_moe"])
    gpu, cpu = (make_config(folder, optimizer=GENTLE, **each) for each in (on_gpu("torch", "float32"), {}))
    batches = make_batches(folder, steps=2)
    error, name = worst(*(change(run(Job(config, batches), 1)[1], config) for config in (gpu, cpu)))
    assert error < 1e-3, name


LATE_CPU_RANK = """
import torch
assert torch.cuda.is_available()
from megarl.cpu.megatron import install
install()
torch.cuda.init()
assert torch.cuda.default_generators == (torch.default_generator,)
"""


def test_a_cpu_rank_keeps_its_generator_if_the_users_code_has_found_the_gpu():
    result = subprocess.run([sys.executable, "-c", LATE_CPU_RANK], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("backend", "dtype", "offload", "resumed_as"),
    [
        ("torch", "float32", False, {}),
        ("torch", "bfloat16", False, {}),
        ("torch", "float32", False, {"ep": 2}),
        ("transformer_engine", "bfloat16", False, {}),
        ("transformer_engine", "bfloat16", True, {}),
        ("transformer_engine", "bfloat16", False, {"tp": 2}),
    ],
    ids=str,
)
def test_a_saved_run_resumes(model, tmp_path, backend, dtype, offload, resumed_as):
    """Not bit for bit: a GPU's backward pass sums in no fixed order."""
    folder = model("qwen3_moe", **SIZES["qwen3_moe"])
    sections = on_gpu(backend, dtype, recompute=True) | {"optimizer": GENTLE | {"offload": offload}}
    first, second = (make_config(folder, parallel=each, **sections) for each in ({}, resumed_as))
    job = Job(first, make_batches(folder, steps=3))
    _, unbroken = run(job, 1)
    run(replace(job, batches=job.batches[:2], save=tmp_path), 1)
    _, resumed = run(Job(second, job.batches[2:], resume=tmp_path), fewest_ranks(second.parallel))
    error, name = worst(change(resumed, first), change(unbroken, first))
    assert error < (1e-3 if dtype == "float32" else 0.15), name


@pytest.mark.parametrize("family", SHAPES)
def test_a_save_and_a_load_take_little_host_memory(tmp_path, family):
    assert max(measure(tmp_path, family, **on_gpu("torch", "bfloat16"))) <= 4


def train_and_sleep(job):
    """Returns the bytes on the GPU awake and asleep, and the weights in either state after each step."""
    learner, seen = make_learner(job.config), []
    for step, updates in enumerate(job.batches, start=1):
        learner.step(job.batch(updates, learner), step)
        awake = torch.cuda.memory_allocated(), snapshot(learner)
        learner.keep(Resident.NOTHING)
        seen.append((awake, (torch.cuda.memory_allocated(), snapshot(learner))))
        learner.keep(Resident.EVERYTHING)
    return seen


@BACKENDS
def test_a_learner_that_sleeps_frees_its_memory_and_trains_on(model, backend, dtype, tolerance):
    folder = model("qwen3_moe", **SIZES["qwen3_moe"])
    config = make_config(folder, optimizer=GENTLE, **on_gpu(backend, dtype))
    job, count = Job(config, make_batches(folder, steps=3)), sum(map(torch.numel, stored(config).values()))
    [steps] = run_ranks(1, train_and_sleep, job, device="cuda")
    for (before, weights), (after, copies) in steps:
        assert before - after >= 16 * count
        torch.testing.assert_close(assemble([copies], config), assemble([weights], config), rtol=0, atol=0)
    error, name = worst(change(assemble([weights], config), config), change(run(job, 1)[1], config))
    assert error < (1e-3 if dtype == "float32" else tolerance), name


@pytest.mark.parametrize(("family", "parallel"), [("deepseek_v3", {"tp": 2}), ("qwen3_moe", {"etp": 2})])
def test_fp8_codes_equal_those_of_a_cpu(tmp_path, family, parallel):
    folder = fp8.wide_model(family, tmp_path)
    config = make_config(folder, parallel=parallel, **on_gpu("torch", "float32"))
    assert fp8.have_whole_tensors_codes(folder, run_ranks(2, fp8.served_boxes, config, True, device="cuda"))
