"""The `transformer_engine` back end on CPU ranks: its real Python, over the stand-ins of tests/rehearsal."""

import importlib.util
import os
import sys
from dataclasses import replace
from fnmatch import fnmatch

import pytest
import torch

from megarl.errors import MegarlError
from tests.learner.cases import GENTLE, Job, change, make_batches, make_config, make_learner, run, worst
from tests.learner.test_gradients import EVERYTHING, UNSHARED, YARN, check
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.engines
ENGINE = {"backend": "transformer_engine"}
RECOMPUTE = ENGINE | {"recompute": True}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 2000}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def test_the_gradient_with_the_settings_of_the_gpu_recipes(model):
    check(
        model("deepseek_v3"),
        parallel={"tp": 2, "pp": 2, "ep": 2},
        learner=RECOMPUTE | OVERLAP,
        megatron={"moe_shared_expert_overlap": True},
        algorithm=EVERYTHING,
    )


def test_the_gradient_through_ring_attention(model):
    # With three ranks, the middle one meets both earlier and later keys.
    learner = ENGINE | UNSHARED | {"max_tokens_per_microbatch": 600}
    check(model("qwen3_moe"), parallel={"cp": 3}, learner=learner, algorithm=EVERYTHING)


def test_the_gradient_with_tied_embeddings_virtual_stages_and_split_experts(model):
    check(model("granitemoe"), parallel={"pp": 2, "vpp": 2, "etp": 2}, learner=ENGINE, algorithm=EVERYTHING)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("deepseek_v3", {"q_lora_rank": None}),
        ("qwen3_moe", {"norm_topk_prob": False, "tie_word_embeddings": True, "rope_parameters": YARN}),
    ],
    ids=["uncompressed-queries", "tied-unnormalised-yarn"],
)
def test_variants_of_a_family(model, family, overrides):
    check(model(family, **overrides), parallel={"tp": 2}, learner=ENGINE | OVERLAP)


@pytest.mark.slow
def test_a_rank_with_no_work(model):
    check(model("glm4_moe"), parallel={"ep": 2}, learner=ENGINE, packing={"shares": (0,) * 9})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("patterns", "parallel"),
    [(["*.experts.*", "*.o_proj.*"], {"ep": 2}), (["*.embed_tokens.*", "model.layers.[01].*"], {"pp": 2})],
    ids=["experts", "stage"],
)
def test_frozen_weights_stay_and_the_rest_learn(model, patterns, parallel):
    def frozen(name):
        return any(fnmatch(name, pattern) for pattern in patterns)

    check(model("qwen3_moe"), parallel=parallel, learner=RECOMPUTE | {"freeze": patterns}, frozen=frozen)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "offload"),
    [
        ("bfloat16", 0.15, True),
        slow("bfloat16", 0.15, False),
        slow("float16", 0.02, False),
        slow("float16", 0.02, True),
    ],
)
def test_half_precision(model, dtype, tolerance, offload):
    check(
        model("deepseek_v3"),
        tolerance=tolerance,
        data={"noise": 0.0},  # rounding would carry a ratio across the clip
        model={"dtype": dtype},
        parallel={"ep": 2},
        learner=ENGINE,
        optimizer={"offload": offload, "loss_scale": {"initial": 1024.0}},
    )


def make_job(model, learner=ENGINE, dtype="float32", offload=False, **sections):
    folder = model("glm4_moe", num_hidden_layers=2)
    optimizer = GENTLE | {"offload": offload}
    config = make_config(folder, model={"dtype": dtype}, learner=learner, optimizer=optimizer, **sections)
    return Job(config, make_batches(folder, steps=3))


@pytest.mark.parametrize(("offload", "stop"), [(False, 2), (True, 2), slow(False, 0), slow(True, 0)])
def test_a_resumed_run_continues_bit_for_bit(model, tmp_path, offload, stop):
    job = make_job(model, dtype="bfloat16", offload=offload)
    _, unbroken = run(job, 1)
    run(replace(job, batches=job.batches[:stop], save=tmp_path), 1)
    _, resumed = run(replace(job, batches=job.batches[stop:], resume=tmp_path), 1)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"), [("transformer_engine", "torch"), ("torch", "transformer_engine")]
)
def test_a_run_continues_on_the_other_back_end(model, tmp_path, first, second):
    """It also holds FusedAdam's stand-in to torch's AdamW, over three steps."""
    before, after = (make_job(model, {"backend": backend}) for backend in (first, second))
    _, unbroken = run(after, 1)
    run(replace(before, batches=before.batches[:2], save=tmp_path), 1)
    _, resumed = run(replace(after, batches=after.batches[2:], resume=tmp_path), 1)
    error, name = worst(change(resumed, after.config), change(unbroken, after.config))
    assert error < 1e-3, name


def step_once(job):
    learner = make_learner(job.config)
    learner.step(job.batch(job.batches[0], learner), 1)
    return learner


def fusions_of_a_step(job):
    from tests.rehearsal.extension import calls

    assert importlib.util.find_spec("fused_weight_gradient_mlp_cuda") is None, "Apex must be absent"
    [chunk] = step_once(job)._chunks
    linear = [x for name, x in chunk.named_parameters() if ".linear_" in name and x.dim() == 2]
    return set(calls), {weight.grad_added_to_main_grad for weight in linear}


def test_a_step_uses_the_fused_kernels_and_accumulates_gradients_without_apex(model):
    [(kernels, accumulated)] = run_ranks(1, fusions_of_a_step, make_job(model), rehearsed=True)
    assert accumulated == {True}
    assert kernels >= {
        *("generic_gemm", "te_general_grouped_gemm", "rmsnorm_bwd", "multi_tensor_adam"),
        *("fused_rope_backward", "fused_attn_bwd", "permute_with_mask_map", "unpermute_with_mask_map"),
    }


def test_the_torch_back_end_names_apex_when_asked_for_that_fusion(model):
    config = make_config(model("llama"), megatron={"gradient_accumulation_fusion": True})
    with pytest.raises(MegarlError, match="gradient_accumulation_fusion needs Apex"):
        run_ranks(1, make_learner, config, rehearsed=True)


def step_when_cudnn_declines(job):
    extension = sys.modules["transformer_engine_torch"]
    refusal = (extension.NVTE_Fused_Attn_Backend.NVTE_No_Backend, "declined")
    extension.get_fused_attn_backend = lambda params: refusal
    step_once(job)


def test_attention_that_cudnn_declines_is_an_error_and_not_a_fall_back(model):
    with pytest.raises(ValueError, match="No dot product attention backend is available"):
        run_ranks(1, step_when_cudnn_declines, make_job(model, dtype="bfloat16"), rehearsed=True)


def allowed_attention(job):
    step_once(job)
    return [os.environ[f"NVTE_{kernel}_ATTN"] for kernel in ("FLASH", "FUSED", "UNFUSED")]


def test_flash_attention_stays_allowed_for_what_cudnn_declines(model):
    job = make_job(model, dtype="bfloat16")
    algorithm = job.config.algorithm.model_copy(update={"kl_coef": 0.1})  # so a second model is built
    job = replace(job, config=job.config.model_copy(update={"algorithm": algorithm}))
    assert run_ranks(1, allowed_attention, job, rehearsed=True) == [["1", "1", "0"]]


def host_optimizers(job):
    [part, *_] = step_once(job)._optimizer.parts
    offloading = part.optimizer
    return offloading.gpu_optimizer, len(offloading.cpu_optimizers), len(offloading.param_to_inner_param)


def test_offload_keeps_all_state_on_the_host_and_updates_weight_by_weight(model):
    job = make_job(model, dtype="bfloat16", offload=True)
    [(on_device, on_host, weights)] = run_ranks(1, host_optimizers, job, rehearsed=True)
    assert (on_device, on_host) == (None, weights)


def traffic_of_a_stage(job):
    """The sizes of the outputs that this stage holds for its backward passes, and its device-wide waits."""
    from megatron.core.pipeline_parallel import schedules

    held, waits, backward_step = [], [], schedules.backward_step

    def observed_backward_step(stage_input, stage_output, *args):
        held.extend(each.numel() for each in stage_output)
        return backward_step(stage_input, stage_output, *args)

    schedules.backward_step = observed_backward_step
    torch.cuda.synchronize = lambda *args: waits.append(sys._getframe(1).f_code.co_name)
    step_once(job)
    return held, waits


def test_a_stage_frees_its_outputs_and_does_not_wait_for_the_device_after_sending(model):
    job = make_job(model, parallel={"pp": 2})
    (held, waits), _ = run_ranks(2, traffic_of_a_stage, job, rehearsed=True)
    assert held == [1, 1]
    assert "_communicate" not in waits
