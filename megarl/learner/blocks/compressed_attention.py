"""DeepSeek-V4's attention in Megatron."""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.experimental_attention_variant import deepseek_v4_hybrid_attention as megatron
from megatron.core.transformer.experimental_attention_variant import (
    deepseek_v4_hybrid_attention_module_specs as specs,
)
from torch import Tensor

from megarl.learner.blocks.builder import BlockBuilder
from megarl.learner.layers import LayerParts
from megarl.models.blocks.compressed_attention import CompressedAttention
from megarl.models.rope import YarnScaling


class WholeLinear(torch.nn.Linear):
    """The `torch` back end's layer that every rank holds whole, with the interface of Megatron's."""

    def __init__(self, inputs: int, outputs: int, *, config: Any, **unused: Any) -> None:
        super().__init__(inputs, outputs, bias=False, dtype=config.params_dtype)

    def forward(self, x: Tensor) -> Any:
        return super().forward(x), None


class CompressedSelfAttention(megatron.DSv4HybridSelfAttention):
    """Megatron's, with a frozen indexer. It asks for Transformer Engine by name, but needs none of it."""

    def __init__(self, config: Any, submodules: Any, *args: Any, **kwargs: Any) -> None:
        config.dsa_kernel_backend = "cudnn"  # the only one for packed sequences; the config's check asks CUDA
        with (
            mock.patch.object(config, "transformer_impl", "transformer_engine"),
            mock.patch.object(megatron, "TELinear", submodules.linear_q_down_proj),
        ):
            super().__init__(config, submodules, *args, **kwargs)
        for name, weight in self.named_parameters():
            weight.requires_grad_(".indexer." not in name)


class CompressedAttentionBuilder(BlockBuilder[CompressedAttention]):
    slot = "csa_qk_layernorm_layer"

    @property
    def symbol(self) -> str:  # type: ignore[override]
        return {0: "W", 4: "C", 128: "H"}[self.block.ratio]

    def fields(self) -> dict[str, Any]:
        block, yarn = self.block, self.block.pooled_rope.scaling
        assert isinstance(yarn, YarnScaling)
        return {
            "experimental_attention_variant": "dsv4_hybrid",
            "num_attention_heads": block.heads,
            "v_head_dim": block.head_dim,
            "qk_pos_emb_head_dim": block.rope.dims,
            "q_lora_rank": block.q_rank,
            "qk_layernorm": True,
            "output_projection_groups": block.output_groups,
            "output_projection_lora_rank": block.output_rank,
            "csa_window_size": block.window,
            "csa_compress_ratios": [getattr(each, "ratio", 0) for _, each in self.architecture.blocks],
            "rotary_base": block.rope.base,
            "csa_compress_rotary_base": block.pooled_rope.base,
            "rotary_scaling_factor": yarn.factor,
            "original_max_position_embeddings": yarn.original_positions,
            "beta_fast": yarn.beta_fast,
            "beta_slow": yarn.beta_slow,
            "dsa_indexer_n_heads": block.index_heads,
            "dsa_indexer_head_dim": block.index_dim,
            "dsa_indexer_topk": block.top_keys,
            "attention_cp_layout": "contiguous",
            "linear_cp_layout": "contiguous",
            "enable_mhc_connections": True,
            "mhc_num_residual_streams": block.streams.count,
            "mhc_sinkhorn_iterations": block.streams.iterations,
            "mhc_norm_eps_inside_sqrt": True,  # as transformers has it
        }

    def tuning(self) -> dict[str, Any]:
        return {"dsa_kernel_backend": "cudnn" if self.config.run.device == "cuda" else "none"}

    def spec(self, parts: LayerParts) -> ModuleSpec:
        if self.config.run.device == "cpu":
            from megarl.cpu import compressed_attention

            compressed_attention.stand_in()
        modules = SimpleNamespace(
            linear=lambda: parts.down if self.uses_engine else WholeLinear,
            layer_norm=lambda **_: parts.norm,
            column_parallel_linear=lambda: parts.column,
            row_parallel_linear=lambda: parts.row,
        )
        settings = SimpleNamespace(
            multi_latent_attention=True, qk_l2_norm=False, normalization="RMSNorm", qk_layernorm=True
        )
        attention = specs.get_dsv4_hybrid_module_spec_for_backend(settings, modules)
        attention.module = CompressedSelfAttention
        return parts.mixer_layer(parts.norm, attention, {})
