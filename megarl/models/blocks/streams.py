"""Hyper-connections: the residual is several streams, which each block mixes by weights that it computes.

See "mHC: Manifold-Constrained Hyper-Connections", arXiv:2512.24880.
"""

from dataclasses import dataclass

from megarl.models.blocks.sizes import FLOAT32, Footprint, PassSizes
from megarl.models.boxes import Box
from megarl.models.tensors import Part, TensorLayout, whole


@dataclass(frozen=True)
class Streams:
    count: int
    iterations: int  # of Sinkhorn's algorithm, which makes the mixing matrix doubly stochastic

    def around(self, inner: dict[str, TensorLayout], prefix: str, hidden: int) -> dict[str, TensorLayout]:
        """A block's tensors together with its hyper-connection's, whose names begin with `prefix`."""
        outputs = self.count * (self.count + 2)
        own = {
            "mapping_proj.weight": whole(f"{prefix}fn", outputs, self.count * hidden, dtype="float32"),
            "bias": whole(f"{prefix}base", outputs, dtype="float32"),
        }
        for number, name in enumerate(("pre", "post", "res")):
            part = Part(Box(f"{prefix}scale", (number,), (1,)), (0,))
            own[f"alpha_{name}"] = TensorLayout((1,), (part,), "float32")
        tensors = {f"inner_layer.{key}": layout for key, layout in inner.items()}
        return tensors | {f"hyper_connection.{key}": layout for key, layout in own.items()}

    def head(self, hidden: int) -> dict[str, TensorLayout]:
        """The tensors that join the streams before the final norm."""
        shapes = {"fn": (self.count, self.count * hidden), "base": (self.count,), "scale": (1,)}
        return {f"decoder.hc_head_{x}": whole(f"hc_head_{x}", *shapes[x], dtype="float32") for x in shapes}

    def widen(self, inner: Footprint, sizes: PassSizes) -> Footprint:
        """A block's footprint with all streams kept, and also as the mapping's input in float32."""
        streams = self.count * sizes.hidden
        return Footprint(inner.kept + streams * (2 + FLOAT32 / sizes.width), inner.transient + 3 * streams)
