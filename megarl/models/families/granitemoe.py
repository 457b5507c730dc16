"""GraniteMoe: Mixtral with four constant multipliers, and all experts of a layer in two tensors."""

from megarl.models.architecture import Architecture
from megarl.models.blocks.experts import ExpertNames
from megarl.models.hf_config import HFConfig

NAMES = ExpertNames(
    block="block_sparse_moe",
    router="router.layer",
    matrices=("input_linear.weight", "output_linear.weight"),
    fused_block="block_sparse_moe",
    fused_router="router",
)


def read(hf_config: HFConfig) -> Architecture:
    hf_config.require(attention_bias=False)
    attention = hf_config.attention(scale=hf_config.number("attention_multiplier", 1.0))
    experts = hf_config.experts(width=hf_config.size("intermediate_size"), names=NAMES)
    return Architecture(
        **hf_config.common(),
        rope=hf_config.plain_rope(),
        layers=hf_config.layers(attention, experts),
        embedding_scale=hf_config.number("embedding_multiplier", 1.0),
        residual_scale=hf_config.number("residual_multiplier", 1.0),
        logit_scale=1 / hf_config.number("logits_scaling", 1.0),
    )
