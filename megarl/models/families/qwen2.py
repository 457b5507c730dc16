"""Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values."""

from megarl.models.architecture import Architecture
from megarl.models.hf_config import HFConfig


def read(hf_config: HFConfig) -> Architecture:
    hf_config.require(use_sliding_window=False)
    attention = hf_config.attention(qkv_bias=True)
    return Architecture(
        **hf_config.common(),
        rope=hf_config.rope(attention.head_dim),
        layers=hf_config.layers(attention, hf_config.dense_mlp()),
    )
