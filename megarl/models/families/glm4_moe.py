"""GLM-4.5 and its kin: DeepSeek's MLPs, and grouped-query attention that rotates half of each head."""

from megarl.models.architecture import Architecture
from megarl.models.families import deepseek_v3
from megarl.models.hf_config import HFConfig


def read(hf_config: HFConfig) -> Architecture:
    attention = hf_config.attention(
        qk_norm=hf_config.flag("use_qk_norm"), qkv_bias=hf_config.flag("attention_bias")
    )
    return Architecture(
        **hf_config.common(norm_eps=1e-5),
        rope=hf_config.rope(attention.head_dim, share=0.5),
        layers=hf_config.layers(attention, deepseek_v3.mlps(hf_config)),
        mtp_layers=deepseek_v3.mtp_layers(hf_config),
    )
