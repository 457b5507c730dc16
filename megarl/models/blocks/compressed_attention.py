"""DeepSeek-V4's attention: a short window of exact keys, and pooled keys for all that came before."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megarl.config.learner import ParallelConfig
from megarl.models.blocks.block import Block, GpuPackage
from megarl.models.blocks.sizes import FLOAT32, CacheSize, Footprint, PassSizes, ServerRanks
from megarl.models.blocks.streams import Streams
from megarl.models.rope import Rope
from megarl.models.tensors import TensorLayout, whole

INDEXED_RATIO = 4


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(Block):
    """All heads share one key, which is also the value. Every `ratio` tokens are pooled into one more key.

    At a ratio of 4 a frozen indexer chooses among the pooled keys. At 128 a query sees all, and at 0 none.
    """

    latent = True
    unshareable = "compressed attention"  # a pool of tokens may straddle a fork
    contiguous = True
    loaded_together = True  # SGLang fuses wq_a with wkv, and a compressor's wkv with wgate, within one call
    gpu_packages = (
        GpuPackage("fast-hadamard-transform", "fast_hadamard_transform", "compressed-attention"),
        GpuPackage("FlashMLA, built from its source,", "flash_mla", "compressed-attention"),
    )

    heads: int
    head_dim: int
    q_rank: int
    output_groups: int  # of heads, each with a low-rank projection of its own
    output_rank: int
    window: int
    ratio: int
    index_heads: int
    index_dim: int
    top_keys: int
    rope: Rope  # of a layer that pools nothing
    pooled_rope: Rope
    streams: Streams

    def tensors(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        own, queries = f"{layer}attn.", self.heads * self.head_dim
        outputs = self.output_groups * self.output_rank
        tensors = {
            "linear_q_down_proj.weight": whole(f"{own}wq_a.weight", self.q_rank, hidden),
            "q_layernorm.weight": whole(f"{own}q_norm.weight", self.q_rank),
            "linear_q_up_proj.weight": whole(f"{own}wq_b.weight", queries, self.q_rank),
            "linear_kv_proj.weight": whole(f"{own}wkv.weight", self.head_dim, hidden),
            "kv_layernorm.weight": whole(f"{own}kv_norm.weight", self.head_dim),
            "linear_o_group_proj": whole(f"{own}wo_a.weight", outputs, queries // self.output_groups),
            "linear_proj.weight": whole(f"{own}wo_b.weight", hidden, outputs),
        }
        core = {"attn_sink": whole(f"{own}attn_sink", self.heads, dtype="float32")}
        if self.ratio:
            core |= self._compressor("compressor.", own, self.head_dim, hidden)
        if self.ratio == INDEXED_RATIO:
            core |= self._compressor("indexer.compressor.", own, self.index_dim, hidden)
            shapes = {
                "wq_b": (self.index_heads * self.index_dim, self.q_rank),
                "weights_proj": (self.index_heads, hidden),
            }
            core |= {
                f"indexer.linear_{x}.weight": whole(f"{own}indexer.{x}.weight", *shapes[x]) for x in shapes
            }
        tensors |= {f"core_attention.{key}": layout for key, layout in core.items()}
        inner = {"input_layernorm.weight": whole(f"{layer}attn_norm.weight", hidden)}
        inner |= {f"self_attention.{key}": layout for key, layout in tensors.items()}
        return self.streams.around(inner, f"{layer}hc_attn_", hidden)

    def is_trained(self, key: str) -> bool:
        return ".indexer." not in key

    def takes_adapter(self, key: str) -> bool:
        return False

    def learner_problems(self, parallel: ParallelConfig) -> Iterator[str]:
        if parallel.tp > 1:
            yield "parallel.tp must be 1, as Megatron cannot divide compressed attention; use parallel.cp"

    def server_problems(self, server: ServerRanks) -> Iterator[str]:
        if self.output_groups % server.attention:
            yield f"{server.attention_name} must divide the model's o_groups, {self.output_groups}"

    def server_share(self, key: str, server: ServerRanks) -> float:
        divided = key.endswith(("linear_q_up_proj.weight", "linear_o_group_proj", "linear_proj.weight"))
        return 1 / server.attention if divided else 1

    def footprint(self, sizes: PassSizes) -> Footprint:
        # Queries are kept before and after their norm and RoPE, and the output before and after its RoPE.
        query = sizes.columns(self.heads * self.head_dim)
        small = sizes.columns(2 * self.q_rank + 6 * self.head_dim + self.output_groups * self.output_rank)
        scores = sizes.tokens * self._pooled(sizes.config.learner.max_tokens_per_microbatch) * FLOAT32
        indices = sizes.tokens * (self.window + self.top_keys) * 4
        inner = Footprint(2 * sizes.hidden + 5 * query + small + indices, 3 * query + scores)
        return self.streams.widen(inner, sizes)

    def cache(self, server: ServerRanks) -> CacheSize:
        # The cache is always FP8, with scales: 0.57 of bfloat16. A tenth of the tokens have a window's slot.
        pooled = self.head_dim + self.index_dim * (self.ratio == INDEXED_RATIO)
        return CacheSize(token=0.57 * (self.head_dim / 10 + pooled * self._pooled(1.0)))

    def mixing_multiply_adds(self, lengths: NDArray[np.float64]) -> float:
        pooled = lengths / 2 * self._pooled(1.0)
        seen = np.minimum(pooled, self.top_keys) if self.ratio == INDEXED_RATIO else pooled
        keys = np.minimum(lengths / 2, self.window) + seen
        return float((lengths * keys).sum()) * self.heads * 2 * self.head_dim

    def _pooled(self, tokens: float) -> float:
        return tokens / self.ratio if self.ratio else 0

    def _compressor(self, module: str, own: str, width: int, hidden: int) -> dict[str, TensorLayout]:
        wide = width * (2 if self.ratio == INDEXED_RATIO else 1)  # there each pool overlaps the one before
        return {
            f"{module}ape": whole(f"{own}{module}ape", self.ratio, wide, dtype="float32"),
            f"{module}norm.weight": whole(f"{own}{module}norm.weight", width),
            f"{module}linear_wkv.weight": whole(f"{own}{module}wkv.weight", wide, hidden),
            f"{module}linear_wgate.weight": whole(f"{own}{module}wgate.weight", wide, hidden),
        }
