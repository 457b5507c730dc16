"""Mamba-2: a state-space layer, whose state has one size however long the sequence is."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megarl.config.learner import ParallelConfig
from megarl.models.blocks.block import Block, GpuPackage
from megarl.models.blocks.sizes import FLOAT32, CacheSize, Footprint, PassSizes, ServerRanks
from megarl.models.tensors import TensorLayout, sections, whole

_CHUNK = 128  # the scan forms the state once for so many tokens


@dataclass(frozen=True)
class Mamba(Block):
    """Each head has a state S [head_dim, state_dim]. A token's step dt decays it and adds to it:

        S <- exp(dt A) S + dt x B^T;    output = S C + D x

    The heads of a group share B and C, which with x first pass a short causal convolution. The output is
    gated by z, and normalised in each group. See "Transformers are SSMs" (Dao and Gu, 2024).
    """

    gpu_packages = (
        GpuPackage("mamba-ssm", "mamba_ssm", "mamba"),
        GpuPackage("causal-conv1d", "causal_conv1d", "mamba"),
    )

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    convolution: int  # the tokens that it spans

    def tensors(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        own, inner = f"{layer}mixer.", self._inner
        convolved = {"x": inner, "B": self._grouped, "C": self._grouped}
        projected = {"z": inner, **convolved, "dt": self.heads}
        tensors = {
            "in_proj.layer_norm_weight": whole(f"{layer}norm.weight", hidden),
            **sections("in_proj.weight", f"{own}in_proj.weight", projected, hidden),
            **sections("conv1d.weight", f"{own}conv1d.weight", convolved, 1, self.convolution),
            **sections("conv1d.bias", f"{own}conv1d.bias", convolved),
            **{key: whole(own + key, self.heads) for key in ("A_log", "D", "dt_bias")},
            "norm.weight": whole(f"{own}norm.weight", inner),
            "out_proj.weight": whole(f"{own}out_proj.weight", hidden, inner),
        }
        return {f"mixer.{key}": layout for key, layout in tensors.items()}

    def takes_adapter(self, key: str) -> bool:
        return (
            super().takes_adapter(key) and "out_proj" not in key
        )  # PEFT refuses it: a fused kernel skips it

    def learner_problems(self, parallel: ParallelConfig) -> Iterator[str]:
        # A recurrence needs whole sequences, so context-parallel ranks divide the heads instead.
        if self.groups % (ranks := parallel.tp * parallel.cp):
            product = f"parallel.tp x parallel.cp is {ranks}"
            yield f"{product}, which does not divide the model's n_groups, {self.groups}"

    def server_problems(self, server: ServerRanks) -> Iterator[str]:
        if self.groups % server.attention:
            yield f"{server.attention_name} must divide the model's n_groups, {self.groups}"

    def learner_pieces(self, key: str, parallel: ParallelConfig, backend: str) -> int:
        return 1 if "layer_norm" in key else parallel.tp

    def server_share(self, key: str, server: ServerRanks) -> float:
        return 1 if "layer_norm" in key else 1 / server.attention

    def footprint(self, sizes: PassSizes) -> Footprint:
        """The footprint with mamba-ssm's kernel, which keeps only its input and its output."""
        inner, projected = (
            sizes.columns(self._inner),
            sizes.columns(2 * (self._inner + self._grouped) + self.heads),
        )
        states = sizes.columns(self._inner * self.state_dim / _CHUNK) * FLOAT32 / sizes.width
        gathering = projected + inner if sizes.shared else 0  # the rows that whole sequences are taken from
        backward = 2 * states + 2 * projected + 2 * inner + gathering
        return Footprint(
            2 * sizes.hidden + projected + 3 * inner, max(backward, 2 * sizes.gathered) + sizes.hidden
        )

    def cache(self, server: ServerRanks) -> CacheSize:
        last_inputs = (self.convolution - 1) * (self._inner + 2 * self._grouped) * 2  # in half precision
        width = FLOAT32 if server.flags.get("mamba_ssm_dtype", "float32") == "float32" else 2
        return CacheSize(state_bytes=(self._inner * self.state_dim * width + last_inputs) / server.attention)

    def mixing_multiply_adds(self, lengths: NDArray[np.float64]) -> float:
        return (
            float(lengths.sum()) * 3 * self._inner * self.state_dim
        )  # it decays, writes and reads the state

    @property
    def _inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def _grouped(self) -> int:
        return self.groups * self.state_dim
