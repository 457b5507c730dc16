"""One gradient, whatever the family, layout, packing or loss: that of a single transformers process."""

import math
from fnmatch import fnmatch

import pytest

from megarl.models import read_architecture
from megarl.models.parallel import fewest_ranks
from tests.learner.cases import GAIN, Job, change, make_config, make_trajectories, run, worst
from tests.support.models import EACH_FAMILY, FAMILIES, family_of
from tests.support.reference import Reference

pytestmark = pytest.mark.engines
EVERYTHING = {"kl_coef": 0.3, "aux_loss_coef": 0.05}
RECOMPUTE = {"recompute": True}
UNSHARED = {"share_prefixes": False}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 64}


def check(folder, *, dp=1, tolerance=None, data=None, packing=None, frozen=lambda name: False, **sections):
    """The sequences have prefixes in common, which the learner shares unless it is told not to."""
    config, reference = make_config(folder, **sections), Reference(folder)
    tolerance = tolerance or family_of(folder).tolerance
    trajectories = make_trajectories(reference, read_architecture(folder), **{"common": 7} | (data or {}))
    expected = {name: x * (not frozen(name)) for name, x in reference.gradients(trajectories, config).items()}
    [metrics], weights = run(
        Job(config, [[trajectories]], **packing or {}), dp * fewest_ranks(config.parallel)
    )
    error, name = worst({name: x / -GAIN for name, x in change(weights, config).items()}, expected)
    print(f"gradient error {error:.1e}")  # the figure in docs/learner.md
    assert error < tolerance, name
    norm = math.sqrt(sum(x.double().square().sum() for x in expected.values()))
    assert metrics["train/grad_norm"] == pytest.approx(norm, rel=tolerance)
    return metrics


def named(case):
    return "-".join(f"{key}{value}".replace(" ", "") for key, value in case.items()) or "alone"


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_each_family_on_one_rank_with_its_own_routes(model, family):
    check(model(family), data={"replay": False}, rollout={"replay_routes": False})


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_each_family_across_tensor_and_pipeline_ranks(model, family):
    check(model(family), parallel=FAMILIES[family].divides | {"pp": 2})


@pytest.mark.parametrize(
    "parallel",
    [
        {"ep": 2},
        {"cp": 2},
        {"etp": 2},
        {"tp": 2, "etp": 2},
        {"tp": 2, "cp": 2, "ep": 4},
        {"ep": 2, "etp": 2},
        {"pp": 3},
        {"pp": 2, "layers_per_stage": [1, 3]},  # a first stage without a router
        {"pp": 2, "vpp": 2},
    ],
    ids=named,
)
def test_layouts_with_every_term_of_the_loss(model, parallel):
    check(model("deepseek_v3"), parallel=parallel, algorithm=EVERYTHING)


def test_without_shared_prefixes(model):
    check(model("deepseek_v3"), parallel={"tp": 2, "cp": 2}, learner=UNSHARED, algorithm=EVERYTHING)


def test_eight_ranks(model):
    check(model("qwen3_moe"), parallel={"tp": 2, "pp": 2, "ep": 4}, algorithm=EVERYTHING)


@pytest.mark.parametrize("parallel", [{"cp": 3}, {"pp": 3}, {"pp": 2, "vpp": 2}], ids=named)
def test_tied_embeddings_with_recomputation(model, parallel):
    learner = RECOMPUTE | {"max_tokens_per_microbatch": 600}
    check(model("granitemoe"), parallel=parallel, learner=learner, algorithm=EVERYTHING)


def test_recomputation_replays_its_own_microbatch(model):
    # Of equal length, so that another micro-batch's routes would fit.
    data, packing = {"lengths": (9, 9, 9, 9), "common": 0}, {"microbatches": 4}
    check(model("qwen3_moe"), parallel={"pp": 2}, learner=RECOMPUTE, data=data, packing=packing)


@pytest.mark.parametrize(("dp", "microbatches"), [(1, 1), (1, 5), (2, 1), (2, 7)])
def test_microbatch_splits(model, dp, microbatches):
    check(model("qwen3_moe"), dp=dp, packing={"microbatches": microbatches}, algorithm=EVERYTHING)


@pytest.mark.parametrize("shares", [(0,) * 9, (1,) * 8 + (0,)], ids=["none", "one"])
def test_a_rank_with_little_or_no_work(model, shares):
    check(model("glm4_moe"), parallel={"ep": 2}, packing={"shares": shares}, algorithm=EVERYTHING)


def test_a_context_rank_without_loss_tokens(model):
    # Only last tokens carry loss, and a sequence's last quarter is rank 0's.
    data = {"lengths": (9, 5), "share": 0.0}
    check(model("mixtral"), parallel={"cp": 2}, learner=UNSHARED, data=data, algorithm={"loss": "gspo"})


@pytest.mark.parametrize(
    "algorithm",
    [
        {"clip_high": 0.28, "dual_clip": 1.3, "aggregation": "seq-mean-token-sum-norm"},
        {"loss": "gspo", "clip": 0.02, "aggregation": "seq-mean-token-mean"},
        {"loss": "cispo", "aggregation": "seq-mean-token-sum"},
        {"proximal": "learner", "importance": {"mode": "truncate", "high": 1.2}},
        {"proximal": "learner", "importance": {"mode": "mask", "low": 0.8, "high": 1.2}},
    ],
    ids=named,
)
def test_losses_through_the_fused_head(model, algorithm):
    # With GSPO the terms of one expert's gradient nearly cancel: it is 3e-5 off even on one rank, unshared.
    tolerance, parallel = 1e-4 if algorithm.get("loss") == "gspo" else 1e-5, {"tp": 2, "cp": 2}
    metrics = check(
        model("mixtral"), tolerance=tolerance, parallel=parallel, algorithm=algorithm | EVERYTHING
    )
    assert 0 < metrics.get("train/importance_clip_fraction", metrics["train/clip_fraction"]) < 1


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        (
            "deepseek_v3",
            {"q_lora_rank": None, "rope_parameters": {"rope_type": "default", "rope_theta": 5e4}},
        ),
        ("qwen3_moe", {"norm_topk_prob": False, "tie_word_embeddings": True, "rope_parameters": YARN}),
    ],
    ids=["uncompressed-queries", "unnormalised-yarn"],
)
def test_variants_of_a_family(model, family, overrides):
    check(model(family, **overrides), parallel={"tp": 2}, data={"lengths": (256, 7, 3)})


@pytest.mark.parametrize("family", ["mixtral", "llama"], ids=["untied", "tied"])
def test_looking_up_the_pad_token_gives_it_no_gradient(model, family):
    # In so small a vocabulary, every rank meets it.
    check(model(family, vocab_size=13, pad_token_id=9), parallel={"tp": 2})


@pytest.mark.parametrize(
    ("patterns", "parallel"),
    [
        (["*.embed_tokens.*", "*.mlp.gate.weight", "lm_head.weight"], {"tp": 2}),
        (["*.experts.*"], {"ep": 2}),
        (["*.embed_tokens.*", "model.layers.[01].*"], {"pp": 2}),  # a whole stage
    ],
    ids=["ends", "experts", "stage"],
)
def test_frozen_weights_stay_and_the_rest_learn(model, patterns, parallel):
    def frozen(name):
        return any(fnmatch(name, pattern) for pattern in patterns)

    check(model("qwen3_moe"), parallel=parallel, learner=RECOMPUTE | {"freeze": patterns}, frozen=frozen)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.15), ("float16", 0.02)])
def test_half_precision(model, dtype, tolerance):
    check(
        model("deepseek_v3"),
        tolerance=tolerance,
        data={"noise": 0.0},  # rounding would carry a ratio across the clip
        model={"dtype": dtype},
        parallel={"tp": 2, "ep": 2},
        optimizer={"loss_scale": {"initial": 1024.0}},
        algorithm={"aux_loss_coef": 1.0},
    )
