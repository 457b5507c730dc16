"""Nemotron's MLPs, dense and routed, which have no gate: down(relu(up(x)) ** 2)."""

from dataclasses import dataclass

from megarl.models.blocks.dense_mlp import DenseMLP
from megarl.models.blocks.experts import Experts
from megarl.models.tensors import TensorLayout, stacked, whole

_UNFUSED = {"bias_activation_fusion": "Megatron fuses only GELU and SwiGLU"}


@dataclass(frozen=True)
class SquaredReluMLP(DenseMLP):
    refused_fields = _UNFUSED

    def tensors(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        up, down = _matrices(f"{layer}mixer.", hidden, self.width)
        norm = whole(f"{layer}norm.weight", hidden)
        return {
            "mlp.linear_fc1.layer_norm_weight": norm,
            "mlp.linear_fc1.weight": up,
            "mlp.linear_fc2.weight": down,
        }


@dataclass(frozen=True)
class SquaredReluExperts(Experts):
    refused_fields = _UNFUSED

    def spellings(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        fused = zip(("up_proj", "down_proj"), self.routed_matrices(f"{layer}mixer.", hidden), strict=True)
        return {f"{layer}mixer.experts.{name}": layout for name, layout in fused}

    def routed_matrices(self, block: str, hidden: int) -> tuple[TensorLayout, TensorLayout]:
        each = [_matrices(f"{block}experts.{i}.", hidden, self.width) for i in range(self.count)]
        return stacked(up for up, _ in each), stacked(down for _, down in each)

    def shared_matrices(self, block: str, hidden: int) -> tuple[TensorLayout, TensorLayout]:
        return _matrices(f"{block}shared_experts.", hidden, self.shared_width)


def _matrices(prefix: str, hidden: int, width: int) -> tuple[TensorLayout, TensorLayout]:
    return whole(f"{prefix}up_proj.weight", width, hidden), whole(f"{prefix}down_proj.weight", hidden, width)
