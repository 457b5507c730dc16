"""The plan's memory against one rank that takes two steps on fake CUDA tensors."""

import json

import pytest

from megarl.config.files import find_config, read_values
from tests.rehearsal.recipe_rank import recipe_job, trace_rank
from tests.support.recipes import TRACED, write_shapes

pytestmark = [pytest.mark.engines, pytest.mark.needs("compiler")]
slow = pytest.mark.slow
FIRST, LAST = 0, -1


def check_plan(trace):
    sizes = trace.planned.total, trace.peak.bytes, trace.planned.activations, trace.activations
    print("planned and traced GiB, in all and of activations:", *(f"{size / 2**30:.2f}" for size in sizes))
    assert trace.planned.total >= trace.peak.bytes, str(trace.peak)
    assert trace.planned.activations == pytest.approx(trace.activations, rel=0.25), str(trace.steps[-1])


def own_reads(reads):
    return {site: count for site, count in reads.items() if site.startswith("megarl")}


def recipe_stages():
    for recipe in TRACED:
        values, _ = read_values(find_config(recipe), [])
        for stage in (FIRST, LAST) if values["parallel"].get("pp", 1) > 1 else (FIRST,):
            yield pytest.param(recipe, stage, marks=slow)


@pytest.mark.parametrize(("recipe", "stage"), list(recipe_stages()))
def test_a_rank_of_each_recipe_stays_within_its_plan(tmp_path, recipe, stage):
    trace = trace_rank(recipe_job(recipe, write_shapes(recipe, tmp_path)), stage)
    check_plan(trace)
    # The second step has more micro-batches, and megarl waits for the device no more often.
    assert own_reads(trace.reads[1]) == own_reads(trace.reads[0]) != {}


# Four layers at full width: a recipe's model, and the changes to its config.json.
MODELS = {
    "qwen": ("qwen3-30b-a3b", {}),
    "glm": ("glm-4.5-air", {}),
    "deepseek": ("deepseek-v3", {"first_k_dense_replace": 1}),
    "dense_latent": ("deepseek-v3", {"first_k_dense_replace": 3}),
    "dense": ("qwen3-30b-a3b", {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288}),
    "wide_experts": (
        "qwen3-30b-a3b",
        {"num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 14336},
    ),
}


def short_job(folder, model, overrides):
    recipe, changes = MODELS[model]
    file = write_shapes(recipe, folder) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"num_hidden_layers": 4} | changes))
    layout = "parallel.tp=2 parallel.pp=2 parallel.ep=8 cluster.learner_ranks=32"
    servers = "rollout.servers.tp=4 rollout.servers.ep=1"
    return recipe_job("qwen3-30b-a3b", folder, f"{layout} {servers} {overrides}".split())


@slow
@pytest.mark.parametrize(
    ("model", "stage", "overrides"),
    [
        ("qwen", FIRST, "learner.recompute=false"),
        ("deepseek", LAST, "learner.recompute=false parallel.ep=16"),
        ("glm", 1, "parallel.pp=4"),
        ("glm", FIRST, "parallel.vpp=2 learner.recompute=false"),
        ("glm", LAST, "parallel.vpp=2 learner.overlap_param_gather=true"),
        ("qwen", LAST, "parallel.tp=4 parallel.etp=2"),
        ("qwen", LAST, "algorithm.loss=gspo algorithm.kl_coef=0.1 algorithm.aux_loss_coef=0.1"),
        ("deepseek", FIRST, "megatron.recompute_num_layers=1 parallel.ep=16"),
        ("dense_latent", FIRST, "parallel.ep=16"),
        ("dense_latent", FIRST, "parallel.cp=4 learner.max_tokens_per_microbatch=65536"),
        ("dense", FIRST, "parallel.ep=1 parallel.cp=2 learner.recompute=false"),
        ("dense", FIRST, "parallel.ep=1 parallel.tp=4"),
        ("dense", LAST, "parallel.ep=1 parallel.tp=1 learner.recompute=false"),
        ("dense", FIRST, "parallel.ep=1 lora.rank=32"),
        ("qwen", LAST, "lora.rank=32 learner.recompute=false"),
        ("wide_experts", FIRST, "parallel.ep=4"),
    ],
)
def test_the_plan_holds_for_layouts_and_models_that_no_recipe_uses(tmp_path, model, stage, overrides):
    check_plan(trace_rank(short_job(tmp_path, model, overrides), stage))


@slow
def test_an_offloaded_rank_peaks_while_it_is_built_and_the_plan_allows_for_it(tmp_path):
    overrides = "optimizer.offload=true parallel.tp=8 learner.max_tokens_per_microbatch=8192"
    trace = trace_rank(short_job(tmp_path, "deepseek", overrides), LAST)
    check_plan(trace)
    assert trace.peak is trace.build
    assert trace.planned.total == pytest.approx(trace.build.bytes, rel=0.05)


@slow
def test_experts_that_get_more_than_their_share_exceed_the_plan(tmp_path):
    trace = trace_rank(short_job(tmp_path, "qwen", ""), FIRST, expert_load=2)
    assert trace.activations > 1.25 * trace.planned.activations
