"""Mixtral: Llama's attention, and a softmax router in every layer."""

from megarl.models.architecture import Architecture
from megarl.models.blocks.experts import ExpertNames
from megarl.models.hf_config import HFConfig

NAMES = ExpertNames(block="block_sparse_moe", matrices=("w1", "w3", "w2"))


def read(hf_config: HFConfig) -> Architecture:
    hf_config.require(sliding_window=None, router_jitter_noise=0.0)
    attention = hf_config.attention()
    experts = hf_config.experts(width=hf_config.size("intermediate_size"), names=NAMES)
    return Architecture(
        **hf_config.common(norm_eps=1e-5),
        rope=hf_config.plain_rope(base=1e6),
        layers=hf_config.layers(attention, experts),
    )
