"""Qwen3-MoE: Qwen3's attention, and a softmax router in every layer."""

from megarl.models.architecture import Architecture
from megarl.models.hf_config import HFConfig


def read(hf_config: HFConfig) -> Architecture:
    # SGLang gives every layer a router, whatever `mlp_only_layers` and `decoder_sparse_step` say.
    hf_config.require(
        attention_bias=False, use_sliding_window=False, mlp_only_layers=[], decoder_sparse_step=1
    )
    attention = hf_config.attention(qk_norm=True)
    experts = hf_config.experts(
        width=hf_config.size("moe_intermediate_size"), normalize=hf_config.flag("norm_topk_prob")
    )
    return Architecture(
        **hf_config.common(),
        rope=hf_config.rope(attention.head_dim),
        layers=hf_config.layers(attention, experts),
    )
