"""Grouped-query attention."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megarl.config.learner import ParallelConfig
from megarl.models.blocks.block import Block, Fp8Layer, causal_pairs, undivided
from megarl.models.blocks.sizes import FLOAT32, CacheSize, Footprint, PassSizes, ServerRanks
from megarl.models.tensors import TensorLayout, interleaved, whole

# Two limits that keep the memory of megarl/learner/attention linear in a micro-batch's rows.
TILE_ROWS = 128  # plain torch forms the scores of so many queries at a time
KEY_COPIES_PER_ROW = 2  # one call of a variable-length kernel gets at most so many keys for each row


@dataclass(frozen=True)
class Attention(Block):
    """Causal attention in which `heads // kv_heads` query heads share each key and value head."""

    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool = False
    qkv_bias: bool = False
    scale: float | None = None  # the factor on attention scores; None is 1 / sqrt(head_dim)
    name: str = "self_attn"  # in the published checkpoints
    norm_name: str = "input_layernorm"

    @property
    def q_proj_heads(self) -> int:
        """The rows of `q_proj`, in heads."""
        return self.heads

    def tensors(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        def qkv(kind: str, *width: int) -> TensorLayout:
            # Megatron keeps each key and value head next to the query heads that use it.
            heads = {"q": self.heads // self.kv_heads, "k": 1, "v": 1}
            rows = {f"{layer}{self.name}.{x}_proj.{kind}": n * self.head_dim for x, n in heads.items()}
            return interleaved(rows, *width, groups=self.kv_heads)

        tensors = {
            "linear_qkv.layer_norm_weight": whole(f"{layer}{self.norm_name}.weight", hidden),
            "linear_qkv.weight": qkv("weight", hidden),
            "linear_proj.weight": whole(
                f"{layer}{self.name}.o_proj.weight", hidden, self.heads * self.head_dim
            ),
        }
        if self.qkv_bias:
            tensors["linear_qkv.bias"] = qkv("bias")
        if self.qk_norm:
            for x in ("q", "k"):
                tensors[f"{x}_layernorm.weight"] = whole(f"{layer}{self.name}.{x}_norm.weight", self.head_dim)
        return {f"self_attention.{key}": layout for key, layout in tensors.items()}

    def learner_problems(self, parallel: ParallelConfig) -> Iterator[str]:
        yield from undivided(parallel, "tp", {"number of attention heads": self.heads})
        if parallel.tp % self.kv_heads:
            yield from undivided(parallel, "tp", {"number of key-value heads": self.kv_heads})
        elif self.heads % parallel.tp == 0:  # several ranks cut up a key-value head's rows, and gather them
            yield from undivided(
                parallel, "tp", {"keys' and values' width": 2 * self.kv_heads * self.head_dim}
            )

    def server_problems(self, server: ServerRanks) -> Iterator[str]:
        ranks, name = server.attention, server.attention_name
        if self.heads % ranks:
            yield f"{name} must divide the model's {self.heads} attention heads"
        elif self.kv_heads % ranks and ranks % self.kv_heads:
            yield f"{name} must divide the model's {self.kv_heads} key-value heads, or be a multiple"

    def server_share(self, key: str, server: ServerRanks) -> float:
        if "norm" in key:
            return 1
        if "linear_qkv" in key:
            held = self.q_proj_heads / server.attention + 2 * self._served_kv_heads(server)
            return held / (self.q_proj_heads + 2 * self.kv_heads)
        return 1 / server.attention

    def fp8_layers(self, server: ServerRanks) -> list[Fp8Layer]:
        keys = "self_attention.linear_qkv.weight", "self_attention.linear_proj.weight"
        heads = self.heads / server.attention, self._served_kv_heads(server)
        return [Fp8Layer(self.name, keys, tuple(count * self.head_dim for count in heads))]

    def footprint(self, sizes: PassSizes) -> Footprint:
        tp = sizes.config.parallel.tp
        query, key = (sizes.columns(n * self.head_dim) for n in (self.heads, max(self.kv_heads, tp)))
        others = query + key if self.qk_norm else 0  # before their norms
        if tp > self.kv_heads:  # each rank gathers the whole projection, and keeps views of it
            others += tp * sizes.columns((self.q_proj_heads + 2 * self.kv_heads) * self.head_dim)
        return attention_footprint(sizes, self.heads, query, key, others)

    def cache(self, server: ServerRanks) -> CacheSize:
        return CacheSize(token=2 * self._served_kv_heads(server) * self.head_dim)

    def mixing_multiply_adds(self, lengths: NDArray[np.float64]) -> float:
        return causal_pairs(lengths) * self.heads * 2 * self.head_dim

    def _served_kv_heads(self, server: ServerRanks) -> float:
        """A server's rank has at least one whole key and value head."""
        return max(self.kv_heads / server.attention, 1)


def attention_footprint(sizes: PassSizes, heads: int, query: float, key: float, others: float) -> Footprint:
    """The footprint of any block around the core attention.

    `query` and `key` are the bytes of the core's operands, and `others` those of all else that is kept.
    """
    operands = 2 * query + 2 * key  # queries, keys, values and output, which each get a gradient
    log_sums = sizes.own_tokens * heads * FLOAT32
    core = _core_footprint(sizes, heads, query, key)
    # The projections' backward passes gather their input, and form its gradient before scattering it.
    transient = max(operands + core.transient, 2 * sizes.gathered) + sizes.hidden
    return Footprint(2 * sizes.hidden + operands + others + log_sums + core.kept, transient)


def _core_footprint(sizes: PassSizes, heads: int, query: float, key: float) -> Footprint:
    """What the core attention needs beyond its operands, its output and their gradients."""
    config, cp = sizes.config, sizes.config.parallel.cp
    plain_torch = config.learner.backend == "torch"
    if not sizes.shared and not plain_torch:
        # A ring sends and receives keys, values and their gradients, sums the queries' gradients in a
        # buffer, and copies out the halves of sequences that a step works on.
        return Footprint(0, 8 * key + 2 * query if cp > 1 else 0)
    all_keys, widened = cp * key, FLOAT32 / sizes.width  # keys and values are gathered from all CP ranks
    gathered = 2 * (all_keys - key)
    if plain_torch and (config.run.device == "cpu" or sizes.width == FLOAT32):
        # A tile's weights and their gradients, and in float32 its keys and values, the sums of their
        # gradients and its share of one of those.
        scores = heads * TILE_ROWS * cp * sizes.own_tokens * FLOAT32
        return Footprint(gathered, 4 * scores + 5 * widened * all_keys)
    if not sizes.shared and cp == 1:
        return Footprint(0, 0)
    # A call's copies of keys and values, and their gradients, each of which is then summed in float32.
    copies = KEY_COPIES_PER_ROW * all_keys
    summing = copies + widened * (copies + all_keys) + all_keys
    # The calls' outputs are kept both apart and joined.
    return Footprint(gathered + query, gathered + max(4 * copies, copies + summing))
