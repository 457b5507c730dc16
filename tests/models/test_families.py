import re

import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megarl.errors import MegarlError
from megarl.models import families, read_architecture
from tests.support.models import FAMILIES

YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {
    "factor": 8.0,
    "original_max_position_embeddings": 8192,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"gpt_oss"}))  # which must state its RoPE
def test_what_a_config_leaves_out_has_the_default_of_transformers(read, tmp_path, family):
    sparse = read(family, rope_parameters=None)
    tiny = FAMILIES[family]
    tiny.save_config(tiny.hf_config(tiny.values(rope_parameters=None)), tmp_path)
    assert read_architecture(tmp_path) == sparse


@pytest.mark.parametrize(("kind", "scaling"), [("default", {}), ("yarn", YARN), ("llama3", LLAMA3)])
def test_the_spellings_of_transformers_4_and_5_agree(read, kind, scaling):
    new = read("qwen3_moe", rope_parameters={"rope_type": kind, "rope_theta": 1e6, **scaling})
    old = {"rope_scaling": {"type": kind, **scaling}, "num_experts": None, "num_local_experts": 8}
    assert new.rope.base == 1e6
    assert read("qwen3_moe", rope_parameters=None, rope_theta=1e6, **old) == new
    assert read("qwen3_moe", rope_parameters={"rope_type": "default", "rope_theta": 1e6}, **old) == new


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
@pytest.mark.parametrize("kind", ["indexed_attention", "deepseek_sparse_attention"])
def test_sparse_attention_under_each_name_that_transformers_has_saved(read, family, kind):
    assert read(family, layer_types=[kind] * read(family).num_layers) == read(family)


@pytest.mark.parametrize(
    ("kind", "scaling"),
    [
        ("yarn", YARN),
        ("yarn", YARN | {"beta_fast": 4}),
        ("yarn", YARN | {"truncate": False}),
        ("llama3", LLAMA3),
    ],
)
def test_stretched_frequencies_are_those_of_transformers(read, tmp_path, kind, scaling):
    rope = read("llama", head_dim=128, rope_parameters={"rope_type": kind, "rope_theta": 5e5, **scaling}).rope
    expected, amplitude = ROPE_INIT_FUNCTIONS[kind](AutoConfig.from_pretrained(tmp_path))
    torch.testing.assert_close(torch.tensor(rope.stretches()), expected * 5e5 ** (torch.arange(64) / 64))
    assert getattr(rope.scaling, "amplitude", 1) == pytest.approx(amplitude)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "model_type", "t5"),
        ("llama", "model_type", ["llama"]),
        ("llama", "original_max_position_embeddings", 32),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 2.0}),
        ("llama", "rope_scaling", {"type": "yarn", **YARN, "attention_factor": 2.0}),
        ("llama", "rope_scaling", "yarn"),
        ("llama", "hidden_size", "48"),
        ("llama", "num_hidden_layers", 0),
        ("llama", "num_hidden_layers", 10**12),
        ("llama", "num_key_value_heads", 3),
        ("llama", "rms_norm_eps", "small"),
        ("llama", "tie_word_embeddings", "false"),
        *((name, *case) for name, family in FAMILIES.items() for case in family.refused),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(read, family, key, value):
    with pytest.raises(MegarlError, match=rf"config\.json: {key}: .* is not supported"):
        read(family, **{key: value})


def test_an_unknown_family_names_the_nearest_and_the_guide(read):
    with pytest.raises(
        MegarlError, match=r'nearest by name is granitemoe\. .*"Adding a family" in CONTRIBUTING'
    ):
        read("llama", model_type="granitemoehybrid")


def test_each_family_has_its_file_of_tests():
    assert {name: family.name for name, family in FAMILIES.items()} == {
        name: name for name in families.FAMILIES
    }


def test_group_routing_that_megatron_scores_differently_is_refused(read):
    with pytest.raises(MegarlError, match="num_experts_per_tok // topk_group must be 2"):
        read("deepseek_v3", num_experts_per_tok=3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot read"),
        ("{", "cannot read"),
        ("[]", "JSON object"),
        ('{"model_type": "llama"}', "is missing"),
    ],
)
def test_a_broken_file_is_named(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(MegarlError, match=re.escape(str(tmp_path))) as caught:
        read_architecture(tmp_path)
    assert cause in str(caught.value)
