"""The gated delta net: linear attention, whose state has one size however long the sequence is."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megarl.config.learner import ParallelConfig
from megarl.models.blocks.block import Block, Fp8Layer, GpuPackage
from megarl.models.blocks.sizes import FLOAT32, CacheSize, Footprint, PassSizes, ServerRanks
from megarl.models.tensors import TensorLayout, sections, whole

_CHUNK = 64  # flash-linear-attention forms the state once for so many tokens


@dataclass(frozen=True)
class DeltaNet(Block):
    """Each value head has a state S [key_dim, value_dim], which a token decays and then corrects:

        S <- exp(g) S;    S <- S + beta k (v - S^T k)^T;    output = S^T q

    Queries, keys and values first pass a short causal convolution. The output is normalised, and gated by z.
    See "Gated Delta Networks" (Yang, Kautz and Hatamizadeh, 2024).
    """

    gpu_packages = (GpuPackage("flash-linear-attention", "fla", "delta-net"),)
    refused_fields = dict.fromkeys(
        ("deterministic_mode", "batch_invariant_mode"), "a delta net has no such kernels for packed sequences"
    )

    key_heads: int
    value_heads: int  # a multiple of the key heads
    key_dim: int
    value_dim: int
    convolution: int  # the tokens that it spans
    by_head: bool = False  # the file's input projection has each key head's rows together, as in Qwen3-Next

    def tensors(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        def cut(key: str, name: str, rows: dict[str, int], *width: int, groups: int = 1) -> None:
            tensors.update(sections(key, f"{own}{name}.weight", rows, *width, groups=groups))

        own, heads = f"{layer}linear_attn.", self.value_heads
        qkv = {"query": self._keys, "key": self._keys, "value": self._values}
        tensors = {"in_proj.layer_norm_weight": whole(f"{layer}input_layernorm.weight", hidden)}
        if self.by_head:
            cut("in_proj.weight", "in_proj_qkvz", qkv | {"z": self._values}, hidden, groups=self.key_heads)
            cut(
                "in_proj.weight", "in_proj_ba", {"beta": heads, "alpha": heads}, hidden, groups=self.key_heads
            )
        else:
            cut("in_proj.weight", "in_proj_qkv", qkv, hidden)
            for section, rows in {"z": self._values, "beta": heads, "alpha": heads}.items():
                cut("in_proj.weight", f"in_proj_{section[0]}", {section: rows}, hidden)
        cut("conv1d.weight", "conv1d", qkv, 1, self.convolution)
        tensors |= {
            "A_log": whole(f"{own}A_log", heads),
            "dt_bias": whole(f"{own}dt_bias", heads),
            "out_norm.weight": whole(f"{own}norm.weight", self.value_dim),
            "out_proj.weight": whole(f"{own}out_proj.weight", hidden, self._values),
        }
        return {f"self_attention.{key}": layout for key, layout in tensors.items()}

    def learner_problems(self, parallel: ParallelConfig) -> Iterator[str]:
        # A recurrence needs whole sequences, so context-parallel ranks divide the heads instead.
        if self.key_heads % (ranks := parallel.tp * parallel.cp):
            yield (
                f"parallel.tp x parallel.cp is {ranks}, which does not divide the model's "
                f"linear_num_key_heads, {self.key_heads}"
            )

    def server_problems(self, server: ServerRanks) -> Iterator[str]:
        if self.key_heads % server.attention:
            yield f"{server.attention_name} must divide the model's linear_num_key_heads, {self.key_heads}"

    def server_share(self, key: str, server: ServerRanks) -> float:
        return 1 if "norm" in key else 1 / server.attention

    def fp8_layers(self, server: ServerRanks) -> list[Fp8Layer]:
        sections = (f"self_attention.in_proj.weight.{name}" for name in ("query", "key", "value", "z"))
        shares = self._keys / server.attention, self._values / server.attention
        return [
            Fp8Layer("linear_attn", (*sections, "self_attention.out_proj.weight"), shares),
            Fp8Layer("linear_attn.in_proj_ba"),  # it has two rows for each head
        ]

    def footprint(self, sizes: PassSizes) -> Footprint:
        """The footprint with flash-linear-attention's kernels."""
        keys, values = sizes.columns(self._keys), sizes.columns(self._values)
        projected = 2 * keys + 2 * values + sizes.columns(2 * self.value_heads)
        repeated = sizes.columns(self.value_heads * self.key_dim)  # keys, once for each value head
        # The kernel keeps q, k, v and a triangle for each chunk. Then come z, and the output before and after
        # its norm and its gate.
        kernel = 2 * repeated + values + sizes.columns(self.value_heads * _CHUNK)
        kept = 2 * sizes.hidden + projected + 2 * keys + kernel + 4 * values
        # Its backward pass forms each chunk's state again, with a gradient. Shared prefixes add the rows
        # from which whole sequences are gathered, and their gradient.
        states = sizes.columns(self._values * self.key_dim / _CHUNK)
        gathering = projected + values if sizes.shared else 0
        backward = 2 * states + 5 * repeated + 2 * values + gathering
        return Footprint(kept, max(backward, 2 * sizes.gathered) + sizes.hidden)

    def cache(self, server: ServerRanks) -> CacheSize:
        last_inputs = (self.convolution - 1) * (2 * self._keys + self._values) * 2  # in half precision
        width = FLOAT32 if server.flags.get("mamba_ssm_dtype", "float32") == "float32" else 2
        return CacheSize(state_bytes=(self._values * self.key_dim * width + last_inputs) / server.attention)

    def mixing_multiply_adds(self, lengths: NDArray[np.float64]) -> float:
        # A token decays the state, reads it with its key, writes to it, and reads it with its query.
        return float(lengths.sum()) * 4 * self._values * self.key_dim

    @property
    def _keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def _values(self) -> int:
        return self.value_heads * self.value_dim
