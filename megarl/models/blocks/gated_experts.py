"""Routed experts beside a shared one that has a gate, as in Qwen3-Next and Qwen3.5."""

from dataclasses import dataclass

from megarl.config.learner import ParallelConfig
from megarl.models.blocks.dense_mlp import swiglu
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.sizes import Footprint, PassSizes, ServerRanks
from megarl.models.tensors import TensorLayout, one_expert, whole

_GATE = "mlp.shared_experts.gate_weight"


@dataclass(frozen=True)
class GatedExperts(Experts):
    """The shared expert's output is multiplied by a sigmoid: one number for each token."""

    @property
    def serves_fp8(self) -> bool:
        return True  # Qwen3.5's loader also takes the scales of all experts in two tensors

    def tensors(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        gate = whole(f"{layer}mlp.shared_expert_gate.weight", 1, hidden)
        return super().tensors(layer, hidden) | {_GATE: gate}

    def shared_matrices(self, block: str, hidden: int) -> tuple[TensorLayout, TensorLayout]:
        return swiglu(f"{block}shared_expert.", hidden, self.shared_width)

    def spellings(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        if len(self.names.matrices) == 3:
            return super().spellings(layer, hidden)
        # Qwen3.5 is published with all experts in two tensors, but its FP8 files hold them one by one.
        first, second = (f"{layer}mlp.{name}" for name in self.names.matrices)
        places = {
            "gate_proj": (first, 0, self.width, hidden),
            "up_proj": (first, self.width, self.width, hidden),
            "down_proj": (second, 0, hidden, self.width),
        }
        return {
            f"{layer}mlp.experts.{expert}.{matrix}.weight": one_expert(name, expert, row, rows, columns)
            for expert in range(self.count)
            for matrix, (name, row, rows, columns) in places.items()
        }

    def learner_pieces(self, key: str, parallel: ParallelConfig, backend: str) -> int:
        return 1 if key.endswith(_GATE) else super().learner_pieces(key, parallel, backend)

    def server_share(self, key: str, server: ServerRanks) -> float:
        return 1 if key.endswith(_GATE) else super().server_share(key, server)

    def footprint(self, sizes: PassSizes) -> Footprint:
        plain = super().footprint(sizes)  # the shared expert's output is kept, for the gate's gradient
        return Footprint(plain.kept + sizes.hidden, plain.transient)
