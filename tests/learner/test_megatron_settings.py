"""The `megatron` section, and the settings that Megatron and torch are given."""

import dataclasses
from pathlib import Path

import pytest
import torch

from megarl.errors import ConfigError, MegarlError
from megarl.learner.megatron_fields import field_types, refusal
from megarl.models import read_architecture
from tests.learner.cases import make_config, make_learner
from tests.learner.test_gradients import check
from tests.support.models import FAMILIES
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.engines
ENGINE = {
    "run": {"device": "cuda"},
    "model": {"dtype": "bfloat16"},
    "learner": {"backend": "transformer_engine"},
}


def field_names(configs):
    from megatron.core.transformer import MLATransformerConfig

    from megarl.learner.transformer_config import derived_fields, tuning_fields

    pairs = [(config, read_architecture(Path(config.model.path))) for config in configs]
    derived, tuning = set(), set()
    for config, architecture in pairs:
        refused_by_blocks = {name for block in architecture.distinct_blocks for name in block.refused_fields}
        derived |= derived_fields(config, architecture).keys() - refused_by_blocks
        tuning |= tuning_fields(config, architecture).keys()
    return {field.name for field in dataclasses.fields(MLATransformerConfig)}, derived, tuning


def test_the_section_knows_megatrons_fields_and_refuses_those_that_are_derived(model):
    configs = [make_config(model(family), **ENGINE) for family in FAMILIES]
    configs.append(make_config(model("llama"), learner={"recompute": True}))
    [(fields, derived, tuning)] = run_ranks(1, field_names, configs)
    assert field_types().keys() == fields >= derived | tuning
    assert {name for name in derived if not refusal(name)} == set()
    assert {name for name in tuning if refusal(name)} == set()


def test_a_field_reaches_megatron_and_selective_recomputation_keeps_the_gradient(model):
    selective = {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "moe"]}
    check(model("qwen3_moe"), parallel={"ep": 2}, megatron=selective, algorithm={"aux_loss_coef": 0.1})
    with pytest.raises(MegarlError, match=r"Megatron refuses .* sets recompute_granularity"):
        run_ranks(
            1, make_learner, make_config(model("qwen3_moe"), megatron={"recompute_granularity": "most"})
        )


@pytest.mark.parametrize("family", ["qwen3_moe", "llama"], ids=["untied", "tied"])
def test_the_gradient_is_the_same_without_apexs_kernel(model, family):
    learner = {"overlap_grad_reduce": True, "bucket_size": 2000}
    check(model(family), dp=2, learner=learner, megatron={"gradient_accumulation_fusion": False})


def test_the_learner_refuses_what_the_checks_refuse(model):
    with pytest.raises(ConfigError, match="routing replay"):
        run_ranks(1, make_learner, make_config(model("qwen3_moe"), megatron={"moe_router_fusion": True}))


def engine_settings(configs):
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    from megarl.learner.attention import EngineAttention
    from megarl.learner.model import stack_spec
    from megarl.learner.optimizer import megatron_optimizer_config
    from megarl.learner.transformer_config import derived_fields

    results = []
    for config in configs:
        overlap = config.learner.overlap_param_gather
        megatron_optimizer_config(config.optimizer, config.model.dtype, overlap).validate()
        architecture = read_architecture(Path(config.model.path))
        fields = derived_fields(config, architecture)
        settings = (MLATransformerConfig if "kv_lora_rank" in fields else TransformerConfig)(**fields)
        layers = vars(stack_spec(config, architecture, settings.transformer_impl).submodules).values()
        mixers = [getattr(getattr(layer, "submodules", None), "self_attention", None) for layer in layers]
        cores = [getattr(getattr(mixer, "submodules", None), "core_attention", None) for mixer in mixers]
        results.append(EngineAttention in cores)
    return results


def test_megatron_accepts_the_settings_of_the_transformer_engine_back_end(model):
    sections = ENGINE | {"parallel": {"tp": 2, "cp": 2, "ep": 2, "pp": 2, "vpp": 2}}
    configs = [make_config(model(family), **sections) for family in ("qwen3_moe", "deepseek_v3", "glm4_moe")]
    deepep = {"learner": ENGINE["learner"] | {"dispatcher": "deepep"}}
    configs += [
        make_config(model("qwen3_moe"), **sections | more)
        for more in (deepep, {"optimizer": {"offload": True}})
    ]
    assert run_ranks(1, engine_settings, configs) == [[True] * len(configs)]


@pytest.mark.parametrize(
    ("device", "offload", "threads"), [("cpu", False, 3), ("cuda", True, 3), ("cuda", False, 1)]
)
def test_a_rank_gets_threads_if_it_computes_on_the_host(device, offload, threads):
    from megarl.job.launch import set_learner_threads

    set_learner_threads(make_config("", run={"device": device}, optimizer={"offload": offload}), 3)
    assert torch.get_num_threads() == threads  # a fixture has set 1, as torchrun does
