"""Attention that normalises its queries, and its keys, across all heads at once."""

from collections.abc import Iterator
from dataclasses import dataclass

from megarl.config.learner import ParallelConfig
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.block import undivided
from megarl.models.tensors import TensorLayout, whole


@dataclass(frozen=True)
class WideNormAttention(Attention):
    def tensors(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        return super().tensors(layer, hidden) | {
            f"self_attention.{x}_layernorm.weight": whole(
                f"{layer}self_attn.{x}_norm.weight", heads * self.head_dim
            )
            for x, heads in (("q", self.heads), ("k", self.kv_heads))
        }

    def learner_problems(self, parallel: ParallelConfig) -> Iterator[str]:
        # The norm sums over the ranks, so no two may have the same head.
        return undivided(parallel, "tp", {"number of key-value heads": self.kv_heads})
