"""Dense Qwen3: Llama with a norm on each query and key head."""

from megarl.models.architecture import Architecture
from megarl.models.hf_config import HFConfig


def read(hf_config: HFConfig) -> Architecture:
    hf_config.require(attention_bias=False, use_sliding_window=False)
    attention = hf_config.attention(head_dim=128, qk_norm=True)
    return Architecture(
        **hf_config.common(),
        rope=hf_config.rope(attention.head_dim),
        layers=hf_config.layers(attention, hf_config.dense_mlp()),
    )
