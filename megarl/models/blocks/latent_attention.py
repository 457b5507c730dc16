"""Multi-head latent attention (MLA)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megarl.config.learner import ParallelConfig
from megarl.models.blocks.attention import attention_footprint
from megarl.models.blocks.block import Block, Fp8Layer, causal_pairs, undivided
from megarl.models.blocks.sizes import FLOAT32, CacheSize, Footprint, PassSizes, ServerRanks
from megarl.models.tensors import TensorLayout, whole


@dataclass(frozen=True)
class LatentAttention(Block):
    """DeepSeek's multi-head latent attention (MLA), which expands keys and values from a low-rank latent."""

    latent = True
    loaded_together = True  # some of SGLang's loaders fuse the two down-projections only within one call

    heads: int
    q_rank: int | None  # the width of the queries' latent; None: queries are not compressed
    kv_rank: int  # the width of the latent that keys and values share
    plain_dim: int  # the dimensions of a query or key head that RoPE leaves alone
    rotary_dim: int  # the dimensions that it rotates
    value_dim: int

    def tensors(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        def weight(name: str, *shape: int) -> TensorLayout:
            return whole(f"{layer}self_attn.{name}.weight", *shape)

        queries = self.heads * (self.plain_dim + self.rotary_dim)
        keys_and_values = self.heads * (self.plain_dim + self.value_dim)
        tensors = {
            "linear_kv_down_proj.weight": weight(
                "kv_a_proj_with_mqa", self.kv_rank + self.rotary_dim, hidden
            ),
            "linear_kv_up_proj.layer_norm_weight": weight("kv_a_layernorm", self.kv_rank),
            "linear_kv_up_proj.weight": weight("kv_b_proj", keys_and_values, self.kv_rank),
            "linear_proj.weight": weight("o_proj", hidden, self.heads * self.value_dim),
        }
        if self.q_rank is None:
            tensors["linear_q_proj.weight"] = weight("q_proj", queries, hidden)
        else:
            tensors["linear_q_down_proj.weight"] = weight("q_a_proj", self.q_rank, hidden)
            tensors["linear_q_up_proj.layer_norm_weight"] = weight("q_a_layernorm", self.q_rank)
            tensors["linear_q_up_proj.weight"] = weight("q_b_proj", queries, self.q_rank)
        norm = {"input_layernorm.weight": whole(f"{layer}input_layernorm.weight", hidden)}
        return norm | {f"self_attention.{key}": layout for key, layout in tensors.items()}

    def learner_problems(self, parallel: ParallelConfig) -> Iterator[str]:
        sizes = {
            "number of attention heads": self.heads,
            "q_lora_rank": self.q_rank or 0,
            "kv_lora_rank + qk_rope_head_dim": self.kv_rank + self.rotary_dim,
        }
        return undivided(parallel, "tp", sizes)

    def server_problems(self, server: ServerRanks) -> Iterator[str]:
        if self.heads % server.attention:
            yield f"{server.attention_name} must divide the model's {self.heads} attention heads"

    def learner_pieces(self, key: str, parallel: ParallelConfig, backend: str) -> int:
        if "_down_proj" in key and backend == "transformer_engine":
            return 1
        return super().learner_pieces(key, parallel, backend)

    def server_share(self, key: str, server: ServerRanks) -> float:
        return 1 if "norm" in key or "_down_proj" in key else 1 / server.attention

    def fp8_layers(self, server: ServerRanks) -> list[Fp8Layer]:
        keys = tuple(key for key in self.tensors("", 1) if key.endswith("proj.weight"))
        widths = self.plain_dim + self.rotary_dim, self.plain_dim + self.value_dim, self.value_dim
        shares = (self.heads / server.attention * width for width in widths)
        return [Fp8Layer("self_attn", keys, (*shares, self.q_rank or 0, self.kv_rank))]

    def footprint(self, sizes: PassSizes) -> Footprint:
        # Megatron pads the values to the keys' size, and cuts a copy of the output back. Each latent is
        # kept before and after its norm.
        query = key = sizes.columns(self.heads * (self.plain_dim + self.rotary_dim))
        others = sizes.columns(self.heads * self.value_dim + 2 * ((self.q_rank or 0) + self.kv_rank))
        return attention_footprint(sizes, self.heads, query, key, others)

    def workspace(self, sizes: PassSizes) -> float:
        # Each block keeps RoPE's angles of its own, for the longest sequence.
        return sizes.config.learner.max_tokens_per_microbatch * self.rotary_dim * FLOAT32

    def cache(self, server: ServerRanks) -> CacheSize:
        # Every rank keeps the whole latent. Decoding uses a second, transposed copy of the up-projection.
        rows = self.heads // server.attention * (self.plain_dim + self.value_dim)
        return CacheSize(token=self.kv_rank + self.rotary_dim, fixed=rows * self.kv_rank)

    def mixing_multiply_adds(self, lengths: NDArray[np.float64]) -> float:
        return causal_pairs(lengths) * self.heads * (self.plain_dim + self.rotary_dim + self.value_dim)
