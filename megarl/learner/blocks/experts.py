"""Routed experts in Megatron, behind our router."""

from functools import partial
from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import get_mlp_module_spec_for_backend
from megatron.core.transformer import ModuleSpec

from megarl.learner.blocks.builder import BlockBuilder
from megarl.learner.grouped_experts import GroupedExperts
from megarl.learner.layers import LayerParts
from megarl.learner.router import Router
from megarl.models.blocks.experts import Experts


class ExpertsBuilder(BlockBuilder[Experts]):
    symbol = "E"
    slot = "moe_layer"

    def fields(self) -> dict[str, Any]:
        experts = self.block
        limited = experts.top_groups < experts.groups
        return {
            "num_moe_experts": experts.count,
            "moe_ffn_hidden_size": experts.width,
            "moe_shared_expert_intermediate_size": experts.shared_width or None,
            "moe_grouped_gemm": self.uses_engine,
            "moe_router_topk": experts.top_k,
            "moe_router_score_function": experts.score,
            "moe_router_pre_softmax": not experts.normalize,
            "moe_router_topk_scaling_factor": None if experts.scale == 1 else experts.scale,
            "moe_router_enable_expert_bias": experts.biased,
            "moe_router_num_groups": experts.groups if limited else None,
            "moe_router_group_topk": experts.top_groups if limited else None,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
            "moe_enable_routing_replay": True,
        }

    def tuning(self) -> dict[str, Any]:
        return {"moe_permute_fusion": self.uses_engine}

    def spec(self, parts: LayerParts) -> ModuleSpec:
        moe = get_mlp_module_spec_for_backend(parts.provider, self.block.count, moe_grouped_gemm=True)
        moe.keywords["submodules"].router = partial(
            Router,
            balanced=self.config.algorithm.aux_loss_coef > 0,
            block_layers=[layer for layer, _ in self.architecture.blocks],
        )
        if experts := self.own_experts():
            moe.keywords["submodules"].experts = experts
        return parts.mlp_layer(parts.norm, moe, {})

    def own_experts(self) -> Any:
        """What builds the experts' module in place of Megatron's, or None. LoRA's adapters need ours."""
        return None if self.uses_engine and not self.config.lora.rank else GroupedExperts
