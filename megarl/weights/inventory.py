"""Which of the learner's ranks holds which weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from megarl.cluster.peers import Peers
from megarl.models import Architecture
from megarl.models.boxes import Box, Shard
from megarl.models.fp8 import scale_name, scale_shape
from megarl.weights.flat import dtype_name
from megarl.weights.formats.safetensors import FP8, TensorSpec
from megarl.weights.plan import Holdings


@dataclass(frozen=True)
class Inventory:
    """Which rank holds which boxes, and the tensors that they add up to."""

    holdings: Holdings
    tensors: dict[str, TensorSpec]  # in the order of the model, so the embedding is first

    @classmethod
    def collect(cls, ranks: Peers, architecture: Architecture, shards: Sequence[Shard]) -> "Inventory":
        """Build the inventory from every rank's shards. Collective."""
        return cls.of(architecture, ranks.all_gather([(each.box, dtype_name(each.dtype)) for each in shards]))

    @classmethod
    def of(cls, architecture: Architecture, held: Sequence[Sequence[tuple[Box, str]]]) -> "Inventory":
        """Build the inventory from each rank's list of (box, dtype)."""
        holdings = Holdings((box for box, _ in boxes) for boxes in held)
        dtypes, shapes = {box.name: dtype for boxes in held for box, dtype in boxes}, {}
        for name, shape in architecture.hf_shapes.items():
            shapes[name] = shape
            if dtypes.get(name) == FP8:
                shapes[scale_name(name)] = scale_shape(shape)
        for name, shape in shapes.items():
            holdings.parts(Box.whole(name, shape))  # raises unless the ranks hold all of it
        return cls(holdings, {name: TensorSpec(name, dtypes[name], shape) for name, shape in shapes.items()})

    @cached_property
    def quantised(self) -> bool:
        return any(tensor.dtype == FP8 for tensor in self.tensors.values())

    @property
    def dtype(self) -> str:
        """The model's main dtype. A few tensors, such as a router's bias, may be wider."""
        return next(iter(self.tensors.values())).dtype
