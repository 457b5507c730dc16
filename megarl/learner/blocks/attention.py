"""Grouped-query attention in Megatron."""

from typing import Any

from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp

from megarl.learner.blocks.builder import BlockBuilder
from megarl.learner.layers import LayerParts
from megarl.models.blocks.attention import Attention
from megarl.models.rope import YarnScaling


class AttentionBuilder(BlockBuilder[Attention]):
    symbol = "*"
    slot = "attention_layer"

    def fields(self) -> dict[str, Any]:
        block, rope = self.block, self.architecture.rope
        # Where whole heads rotate, YaRN's factor on queries and on keys is its square on their product.
        amplitude = rope.scaling.amplitude if rope and isinstance(rope.scaling, YarnScaling) else 1.0
        return {
            "num_attention_heads": block.heads,
            "num_query_groups": block.kv_heads,
            "kv_channels": block.head_dim,
            "qk_layernorm": block.qk_norm,
            "add_qkv_bias": block.qkv_bias,
            "softmax_scale": (block.scale or block.head_dim**-0.5) * amplitude**2,
        }

    def tuning(self) -> dict[str, Any]:
        return {"apply_rope_fusion": self.uses_engine}

    def spec(self, parts: LayerParts) -> ModuleSpec:
        head_norm = parts.norm if self.block.qk_norm else IdentityOp
        submodules = SelfAttentionSubmodules(
            linear_qkv=parts.column_after_norm,
            core_attention=parts.core,
            linear_proj=parts.row,
            q_layernorm=head_norm,
            k_layernorm=head_norm,
        )
        attention = ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, submodules)
        keys = {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}
        return parts.mixer_layer(parts.norm_before, attention, keys)
