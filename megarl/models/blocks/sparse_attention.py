"""DeepSeek's sparse attention (DSA): latent attention over the keys that a small indexer scores highest."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megarl.config.learner import ParallelConfig
from megarl.models.blocks.block import Fp8Layer, GpuPackage, causal_pairs
from megarl.models.blocks.latent_attention import LatentAttention
from megarl.models.blocks.sizes import FLOAT32, CacheSize, Footprint, PassSizes, ServerRanks
from megarl.models.tensors import TensorLayout, whole

_INDEXED_AT_ONCE = 8192  # queries whose scores Megatron's fused indexer holds


@dataclass(frozen=True)
class SparseAttention(LatentAttention):
    """The indexer is frozen: choosing keys has no gradient, and its own loss is for pre-training."""

    # Megatron's kernels choose keys within ranges of rows, and a prefix tree's paths are not ranges.
    unshareable = "sparse attention"
    gpu_packages = (GpuPackage("TileLang", "tilelang", "sparse-attention"),)
    refused_fields = dict.fromkeys(["cp_comm_type"], "sparse attention gathers all keys")

    index_heads: int
    index_dim: int
    top_keys: int  # that each query attends to
    index_interleaved: bool  # RoPE pairs neighbouring dimensions in the indexer, and not halves
    reuses: bool = False  # it has no indexer, and attends to the keys that the last one chose

    @property
    def continues_stage(self) -> str | None:
        return "reuses an earlier layer's choice of keys" if self.reuses else None

    def tensors(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        assert self.q_rank is not None
        shapes = {
            "linear_wq_b.weight": (self.index_heads * self.index_dim, self.q_rank),
            "linear_wk.weight": (self.index_dim, hidden),
            "linear_weights_proj.weight": (self.index_heads, hidden),
            "k_norm.weight": (self.index_dim,),
            "k_norm.bias": (self.index_dim,),
        }
        own = f"{layer}self_attn.indexer."
        return super().tensors(layer, hidden) | {
            f"self_attention.core_attention.indexer.{key}": whole(own + key.removeprefix("linear_"), *shape)
            for key, shape in shapes.items()
            if not self.reuses
        }

    def is_trained(self, key: str) -> bool:
        return ".indexer." not in key

    def takes_adapter(self, key: str) -> bool:
        return super().takes_adapter(key) and "linear_kv_up_proj" not in key  # Megatron only reads its weight

    def learner_pieces(self, key: str, parallel: ParallelConfig, backend: str) -> int:
        return 1 if ".indexer." in key else super().learner_pieces(key, parallel, backend)

    def server_share(self, key: str, server: ServerRanks) -> float:
        return 1 if ".indexer." in key else super().server_share(key, server)

    def fp8_layers(self, server: ServerRanks) -> list[Fp8Layer]:
        return []  # SGLang's FP8 indexer fuses and converts its weights differently on each kind of GPU

    def footprint(self, sizes: PassSizes) -> Footprint:
        """The footprint with fused kernels. Each head attends in the latent's width, to gathered latents."""
        latent, all_tokens = self.kv_rank + self.rotary_dim, sizes.tokens * sizes.config.parallel.cp
        queries = sizes.columns(self.heads * (self.plain_dim + self.rotary_dim + latent))
        outputs = sizes.columns(self.heads * (self.kv_rank + self.value_dim))
        latents = all_tokens * latent * sizes.width + 2 * sizes.columns((self.q_rank or 0) + self.kv_rank)
        chosen = sizes.tokens * min(self.top_keys, all_tokens) * 4
        indexing = sizes.tokens * self.index_heads * self.index_dim * sizes.width * 2 + 2 * chosen
        indexing += min(sizes.tokens, _INDEXED_AT_ONCE) * all_tokens * FLOAT32
        backward = queries + outputs + all_tokens * latent * FLOAT32
        kept = 2 * sizes.hidden + queries + outputs + latents + chosen
        return Footprint(kept, max(backward, indexing) + 2 * sizes.gathered)

    def cache(self, server: ServerRanks) -> CacheSize:
        plain = super().cache(server)  # the indexer's keys are in FP8, with a scale: 2-byte values' worth
        return plain._replace(token=plain.token + (self.index_dim + FLOAT32) / 2)

    def mixing_multiply_adds(self, lengths: NDArray[np.float64]) -> float:
        attended = causal_pairs(lengths) - causal_pairs(np.maximum(lengths - self.top_keys, 0))
        # The indexer has no backward pass, and so a third of the cost.
        indexed = 0 if self.reuses else causal_pairs(lengths) * self.index_heads * self.index_dim / 3
        return attended * self.heads * (2 * self.kv_rank + self.rotary_dim) + indexed
