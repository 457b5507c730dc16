"""Attention whose output is gated, as in Qwen3-Next and Qwen3.5."""

from dataclasses import dataclass

from megarl.models.blocks.attention import Attention
from megarl.models.blocks.sizes import Footprint, PassSizes
from megarl.models.tensors import TensorLayout, row_ranges


@dataclass(frozen=True)
class GatedAttention(Attention):
    """Each head's output is multiplied by the sigmoid of a gate, which `q_proj` computes beside its query."""

    @property
    def q_proj_heads(self) -> int:
        return 2 * self.heads

    def tensors(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        # The file has each head's query and then its gate. Megatron has, for each key-value head, all its
        # queries, all their gates, the key and the value.
        q, k, v = (f"{layer}self_attn.{x}_proj.weight" for x in "qkv")
        size, sharers, ranges = self.head_dim, self.heads // self.kv_heads, []
        for group in range(self.kv_heads):
            heads = range(group * sharers, (group + 1) * sharers)
            ranges += [(q, (2 * head + is_gate) * size, size) for is_gate in (0, 1) for head in heads]
            ranges += [(k, group * size, size), (v, group * size, size)]
        fused = row_ranges(ranges, hidden)
        return super().tensors(layer, hidden) | {"self_attention.linear_qkv.weight": fused}

    def footprint(self, sizes: PassSizes) -> Footprint:
        plain = super().footprint(sizes)  # the gate and the gated output are kept too
        return Footprint(plain.kept + 2 * sizes.columns(self.heads * self.head_dim), plain.transient)
