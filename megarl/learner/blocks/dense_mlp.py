"""The dense MLP in Megatron."""

from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import get_mlp_module_spec_for_backend
from megatron.core.transformer import ModuleSpec

from megarl.learner.blocks.builder import BlockBuilder
from megarl.learner.layers import LayerParts
from megarl.models.blocks.dense_mlp import DenseMLP


class DenseMLPBuilder(BlockBuilder[DenseMLP]):
    symbol = "-"
    slot = "mlp_layer"

    def fields(self) -> dict[str, Any]:
        return {"ffn_hidden_size": self.block.width}

    def spec(self, parts: LayerParts) -> ModuleSpec:
        keys = {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}
        mlp = get_mlp_module_spec_for_backend(parts.provider)
        mlp.keywords["submodules"].linear_fc1 = parts.column_after_norm
        return parts.mlp_layer(parts.norm_before, mlp, keys)
