"""Attention with norms across its heads in Megatron, which has only norms of single heads."""

from typing import Any

from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import ModuleSpec
from torch import Tensor

from megarl.learner.blocks.attention import AttentionBuilder
from megarl.learner.layers import LayerParts, RMSNorm


class QueryNorm(RMSNorm):
    """Each tensor-parallel rank has some heads, and the whole weight, whose gradient Megatron sums."""

    heads = "num_attention_heads"

    def __init__(self, config: Any, hidden_size: int, eps: float, **unused: Any) -> None:
        super().__init__(config, getattr(config, self.heads) * hidden_size, eps)

    def forward(self, x: Tensor) -> Tensor:
        """Normalise [..., this rank's heads, width]."""
        own = x.float().square().sum((-1, -2), keepdim=True)
        # An all-reduce in the forward pass, and another in the backward pass.
        total = tensor_parallel.reduce_from_tensor_model_parallel_region(own)
        total = tensor_parallel.copy_to_tensor_model_parallel_region(total)
        weight = self.weight.view(-1, *x.shape[-2:])[parallel_state.get_tensor_model_parallel_rank()]
        return (x * (total / len(self.weight) + self.eps).rsqrt() * weight).to(x.dtype)


class KeyNorm(QueryNorm):
    heads = "num_query_groups"


class WideNormAttentionBuilder(AttentionBuilder):
    def spec(self, parts: LayerParts) -> ModuleSpec:
        layer = super().spec(parts)
        attention = layer.submodules.self_attention.submodules
        attention.q_layernorm, attention.k_layernorm = QueryNorm, KeyNorm
        return layer
