"""Latent attention in Megatron."""

from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.multi_latent_attention import MLASelfAttention, MLASelfAttentionSubmodules
from torch import Tensor

from megarl.cpu.megatron_gaps import fill_gaps
from megarl.learner.blocks.builder import BlockBuilder
from megarl.learner.layers import LayerParts
from megarl.models.blocks.latent_attention import LatentAttention
from megarl.models.rope import YarnScaling

# A checkpoint has each latent's norm under the key that it has when fused into the next layer.
LATENT_NORM_KEYS = {
    f"self_attention.{x}_layernorm.": f"self_attention.linear_{x}_up_proj.layer_norm_" for x in ("q", "kv")
}


class LatentSelfAttention(MLASelfAttention):
    """Megatron's latent attention, with two corrections that make it match transformers."""

    def _resolve_qk_norm_config(self, submodules: MLASelfAttentionSubmodules) -> dict[str, Any]:
        # Megatron would put a norm before an uncompressed query projection, which no checkpoint has.
        return vars(submodules)

    def _qkv_down_projection(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        query, key_value = super()._qkv_down_projection(hidden_states)
        if key_value.shape[-1] < self.config.kv_lora_rank + self.config.qk_pos_emb_head_dim:
            # Given a shard of the columns, Megatron never sums the rotary key's gradient over the ranks.
            key_value = tensor_parallel.gather_from_tensor_model_parallel_region(key_value)
            key_value = tensor_parallel.scatter_to_sequence_parallel_region(key_value)
        return query, key_value


class LatentAttentionBuilder(BlockBuilder[LatentAttention]):
    symbol = "+"
    slot = "mla_layer"

    def fields(self) -> dict[str, Any]:
        block, rope = self.block, self.architecture.rope
        assert rope is not None
        fields = {
            "num_attention_heads": block.heads,
            "q_lora_rank": block.q_rank,
            "kv_lora_rank": block.kv_rank,
            "qk_head_dim": block.plain_dim,
            "qk_pos_emb_head_dim": block.rotary_dim,
            "v_head_dim": block.value_dim,
            "qk_layernorm": True,
            "rotary_base": rope.base,
        }
        if not isinstance(yarn := rope.scaling, YarnScaling):
            return fields | {"rope_type": "rope", "rotary_scaling_factor": 1.0}
        return fields | {
            "rope_type": "yarn",
            "rotary_scaling_factor": yarn.factor,
            "original_max_position_embeddings": yarn.original_positions,
            "beta_fast": yarn.beta_fast,
            "beta_slow": yarn.beta_slow,
            "mscale": yarn.mscale,
            "mscale_all_dim": yarn.mscale_all_dim,
        }

    def spec(self, parts: LayerParts) -> ModuleSpec:
        fill_gaps()
        submodules = MLASelfAttentionSubmodules(
            linear_q_proj=parts.column,
            linear_q_down_proj=parts.down,
            q_layernorm=parts.norm_before,
            linear_q_up_proj=parts.column_after_norm,
            linear_kv_down_proj=parts.down,
            kv_layernorm=parts.norm_before,
            linear_kv_up_proj=parts.column_after_norm,
            core_attention=parts.core,
            linear_proj=parts.row,
        )
        attention = ModuleSpec(LatentSelfAttention, {"attn_mask_type": AttnMaskType.causal}, submodules)
        return parts.mixer_layer(parts.norm, attention, LATENT_NORM_KEYS)
