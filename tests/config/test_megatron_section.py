"""What the checks refuse in the `megatron` section ends a real learner, and what they accept trains."""

import ast
import itertools
import re

import pytest

from megarl.errors import ConfigError
from megarl.job.preflight import check_job
from megarl.learner.megatron_combinations import combination_problems
from megarl.learner.megatron_fields import field_default, field_types, megatron_problems
from megarl.models import read_architecture
from megarl.models.parallel import fewest_ranks
from tests.learner.cases import Job, change, make_config, make_trajectories, run, worst
from tests.support.models import make_model
from tests.support.reference import Reference
from tests.support.runs import write_job

SELECTIVE = {"recompute_granularity": "selective"}
RECOMPUTE = {"learner": {"recompute": True}}
# The section, the other sections, and a part of the refusal. Megatron itself raises on each.
COMBINATIONS = [
    ({"recompute_granularity": "most"}, {}, "must be one of full, selective, not 'most'"),
    ({"attention_backend": "cudnn"}, {}, "must be one of flash, fused"),
    ({"moe_permute_fusion": True}, {}, "needs learner.backend: transformer_engine"),
    ({"moe_enable_deepep": True}, {}, "needs learner.dispatcher: deepep"),
    ({"mla_proj_use_quantization": True}, {}, "needs a model with latent attention"),
    ({"overlap_p2p_comm": True, "batch_p2p_comm": False}, {"parallel": {"pp": 2}}, "needs parallel.vpp"),
    ({"overlap_p2p_comm": True}, {"parallel": {"pp": 2, "vpp": 2}}, "needs megatron.batch_p2p_comm: false"),
    ({"cpu_offloading": True}, RECOMPUTE, "and no recomputation"),
    ({"moe_layer_recompute": True}, RECOMPUTE, "needs no full recomputation"),
    ({"distribute_saved_activations": True}, RECOMPUTE | {"parallel": {"tp": 2}}, "needs parallel.tp: 1"),
    ({"recompute_granularity": "full"}, {}, "learner.recompute sets all three"),
    (SELECTIVE, RECOMPUTE, "needs learner.recompute: false"),
    (SELECTIVE | {"recompute_modules": ["attention"]}, {}, "must be a list of some of core_attn"),
    (SELECTIVE | {"recompute_modules": ["moe_act"]}, {}, "moe_act needs experts, and learner.backend"),
    (
        SELECTIVE | {"recompute_modules": ["shared_experts"], "moe_shared_expert_overlap": True},
        {},
        "needs megatron.moe_shared_expert_overlap: false",
    ),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model("glm4_moe", tmp_path_factory.mktemp("glm"))


@pytest.fixture(scope="module")
def train(model):
    """Gives what one step under these sections adds to the weights."""
    batch = [[make_trajectories(Reference(model), read_architecture(model), lengths=(6, 9, 14))]]

    def train(**sections):
        config = make_config(model, **sections)
        return change(run(Job(config, batch), fewest_ranks(config.parallel))[1], config)

    return train


@pytest.mark.parametrize(
    ("name", "value", "harmless"),
    [
        ("fp8", "hybrid", None),
        ("fp4", "e2m1", None),
        ("tp_comm_overlap", True, False),
        ("fused_single_qkv_rope", True, False),
        ("use_ring_exchange_p2p", True, False),
        ("num_microbatches_with_partial_activation_checkpoints", 1, None),
        ("moe_router_padding_for_fp8", True, False),
        ("moe_dispatch_fwd_dtype", "mxfp8", "bf16"),
        ("timers", "mine", None),
    ],
)
def test_a_field_that_crashes_is_refused_unless_it_keeps_its_default(name, value, harmless):
    [problem] = megatron_problems({name: value})
    assert problem.startswith(f"megatron.{name} cannot be set: it ")
    assert megatron_problems({name: harmless}) == []


@pytest.mark.parametrize(("section", "others", "expected"), COMBINATIONS)
def test_a_combination_is_refused_before_anything_starts(tmp_path, model, section, others, expected):
    with pytest.raises(ConfigError) as caught:
        check_job(str(write_job(tmp_path, model, megatron=section, **others)), [], inputs=False)
    [problem] = caught.value.problems
    assert expected in problem


def test_a_block_refuses_a_field_and_says_why(tmp_path):
    folder = make_model("deepseek_v32", tmp_path)
    config = make_config(folder, megatron={"cp_comm_type": "p2p"})
    problems = combination_problems(config, read_architecture(folder))
    assert problems == ["megatron.cp_comm_type cannot be set: sparse attention gathers all keys"]


def test_deterministic_attention_needs_transformer_engines_variable(model, monkeypatch):
    config = make_config(
        model, megatron={"deterministic_mode": True}, learner={"backend": "transformer_engine"}
    )
    monkeypatch.delenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", raising=False)
    assert "NVTE_ALLOW_NONDETERMINISTIC_ALGO=0" in combination_problems(config, read_architecture(model))[0]
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    assert combination_problems(config, read_architecture(model)) == []


@pytest.mark.engines
@pytest.mark.slow
@pytest.mark.parametrize(("section", "others"), [case[:2] for case in COMBINATIONS])
def test_megatron_raises_on_that_combination(train, section, others):
    with pytest.raises(Exception, match=r"Megatron refuses|overlap_p2p_comm|overlapping p2p"):
        train(megatron=section, **others)


def other_values(name):
    """Each value of a switch or a choice but its default, and one value of an optional number."""
    annotation, default = field_types()[name], field_default(name)
    if literal := re.search(r"Literal(\[.*?\])", annotation):
        return [value for value in ast.literal_eval(literal[1]) if value != default]
    if "bool" in annotation:
        return [not default]
    return [2] if annotation in ("Optional[int]", "int | None") else []


def culprits(settings, error_of):
    """The settings that fail alone. Most are harmless, so all are tried together, and halved on an error."""
    if (error := error_of(dict(settings))) is None:
        return {}
    if len(settings) == 1:
        return {settings[0]: error}
    half = len(settings) // 2
    return culprits(settings[:half], error_of) | culprits(settings[half:], error_of)


@pytest.mark.engines
@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "parallel", "tolerance"), [("float32", {"pp": 2}, 1e-4), ("bfloat16", {"tp": 2}, 0.15)]
)
def test_every_switch_and_choice_that_is_accepted_keeps_the_gradient(
    model, train, dtype, parallel, tolerance
):
    """After an upgrade of Megatron, this names the new fields that must be refused."""
    sections = {"model": {"dtype": dtype}, "parallel": parallel}
    architecture, expected = read_architecture(model), train(**sections)

    def accepted(section):
        config = make_config(model, megatron=section, **sections)
        return not megatron_problems(section) and not combination_problems(config, architecture)

    def error_of(section):
        try:
            error, name = worst(train(megatron=section, **sections), expected)
        except Exception as failure:
            return repr(failure)
        return None if error < tolerance else f"{name} is off by {error}"

    fields = [
        [(name, value) for value in other_values(name) if accepted({name: value})] for name in field_types()
    ]
    failures = {}
    for settings in itertools.zip_longest(*fields):  # each field's first value, then each one's second
        failures |= culprits([setting for setting in settings if setting], error_of)
    assert sum(map(len, fields)) > 100
    assert failures == {}
