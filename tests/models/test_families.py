import re

import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megarl.errors import MegarlError
from megarl.models import read_architecture
from tests.support.models import FAMILIES

YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {
    "factor": 8.0,
    "original_max_position_embeddings": 8192,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_config_leaves_out_has_the_default_of_transformers(read, tmp_path, family):
    sparse = read(family, rope_parameters=None)
    AutoConfig.from_pretrained(tmp_path).to_json_file(tmp_path / "config.json", use_diff=False)
    assert read_architecture(tmp_path) == sparse


@pytest.mark.parametrize(("kind", "scaling"), [("default", {}), ("yarn", YARN), ("llama3", LLAMA3)])
def test_the_spellings_of_transformers_4_and_5_agree(read, kind, scaling):
    new = read("qwen3_moe", rope_parameters={"rope_type": kind, "rope_theta": 1e6, **scaling})
    old = {"rope_scaling": {"type": kind, **scaling}, "num_experts": None, "num_local_experts": 8}
    assert new.rope.base == 1e6
    assert read("qwen3_moe", rope_parameters=None, rope_theta=1e6, **old) == new
    assert read("qwen3_moe", rope_parameters={"rope_type": "default", "rope_theta": 1e6}, **old) == new


@pytest.mark.parametrize(
    ("kind", "scaling"), [("yarn", YARN), ("yarn", YARN | {"beta_fast": 4}), ("llama3", LLAMA3)]
)
def test_stretched_frequencies_are_those_of_transformers(read, tmp_path, kind, scaling):
    rope = read("llama", head_dim=128, rope_parameters={"rope_type": kind, "rope_theta": 5e5, **scaling}).rope
    expected, amplitude = ROPE_INIT_FUNCTIONS[kind](AutoConfig.from_pretrained(tmp_path))
    torch.testing.assert_close(torch.tensor(rope.stretches()), expected * 5e5 ** (torch.arange(64) / 64))
    assert getattr(rope.scaling, "amplitude", 1) == pytest.approx(amplitude)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "model_type", "gpt_oss"),
        ("llama", "model_type", ["llama"]),
        ("llama", "hidden_act", "gelu"),
        ("llama", "attention_bias", True),
        ("llama", "original_max_position_embeddings", 32),
        ("mixtral", "rope_scaling", {"type": "yarn", **YARN}),
        ("granitemoe", "head_dim", 16),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 2.0}),
        ("llama", "rope_scaling", {"type": "yarn", **YARN, "truncate": False}),
        ("llama", "rope_scaling", "yarn"),
        ("llama", "hidden_size", "48"),
        ("llama", "num_hidden_layers", 0),
        ("llama", "num_hidden_layers", 10**12),
        ("llama", "num_key_value_heads", 3),
        ("llama", "rms_norm_eps", "small"),
        ("llama", "tie_word_embeddings", "false"),
        ("qwen2", "use_sliding_window", True),
        ("qwen3", "layer_types", ["sliding_attention"] * 4),
        ("qwen3_moe", "mlp_only_layers", [0]),
        ("qwen3_moe", "num_experts_per_tok", 9),
        ("mixtral", "sliding_window", 4096),
        ("mixtral", "num_experts_per_tok", 1),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "n_group", 3),
        ("deepseek_v3", "rope_interleave", False),
        ("glm4_moe", "norm_topk_prob", False),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(read, family, key, value):
    with pytest.raises(MegarlError, match=rf"config\.json: {key}: .* is not supported"):
        read(family, **{key: value})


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
