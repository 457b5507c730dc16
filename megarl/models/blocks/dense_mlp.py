"""The gated MLP that every token goes through."""

from collections.abc import Iterator
from dataclasses import dataclass

from megarl.config.learner import ParallelConfig
from megarl.models.blocks.block import Block, Fp8Layer, undivided
from megarl.models.blocks.sizes import Footprint, PassSizes, ServerRanks
from megarl.models.tensors import TensorLayout, interleaved, whole


@dataclass(frozen=True)
class DenseMLP(Block):
    """SwiGLU: down(silu(gate(x)) * up(x))."""

    width: int

    def tensors(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        first, second = swiglu(f"{layer}mlp.", hidden, self.width)
        return {
            "mlp.linear_fc1.layer_norm_weight": whole(f"{layer}post_attention_layernorm.weight", hidden),
            "mlp.linear_fc1.weight": first,
            "mlp.linear_fc2.weight": second,
        }

    def learner_problems(self, parallel: ParallelConfig) -> Iterator[str]:
        return undivided(parallel, "tp", {"MLP width": self.width})

    def server_problems(self, server: ServerRanks) -> Iterator[str]:
        return iter(())

    def server_share(self, key: str, server: ServerRanks) -> float:
        return 1 if "norm" in key else 1 / int(server.flags.get("moe_dense_tp_size", server.tp))

    def fp8_layers(self, server: ServerRanks) -> list[Fp8Layer]:
        keys = "mlp.linear_fc1.weight", "mlp.linear_fc2.weight"
        return [Fp8Layer("mlp", keys, (self.width * self.server_share(keys[0], server),))]

    def footprint(self, sizes: PassSizes) -> Footprint:
        # Gate, up and their product are kept. The gradients of all three then take the product's place.
        inner = sizes.columns(self.width)
        return Footprint(2 * sizes.hidden + 3 * inner, 2 * max(inner, sizes.gathered) + sizes.hidden)


def swiglu(
    prefix: str, hidden: int, width: int, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> tuple[TensorLayout, TensorLayout]:
    """The layouts of a gated MLP's matrices: gate above up [2 x width, hidden], and down [hidden, width]."""
    gate, up, down = (f"{prefix}{name}.weight" for name in names)
    return interleaved({gate: width, up: width}, hidden), whole(down, hidden, width)
