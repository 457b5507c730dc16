"""What the learner's ranks tell each other about weights, over their gloo control group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from megarl.boxes import Box, Shard
from megarl.errors import MegarlError
from megarl.models import Architecture
from megarl.weights.formats.safetensors import Entry
from megarl.weights.packing import dtype_name
from megarl.weights.plan import Holdings

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Ranks:
    """All methods are collective. Rank 0 leads."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        self.leads = self.rank == 0

    def everyones[T](self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def to_leader[T](self, value: T) -> list[T]:
        """Each rank's value on the leader, and nothing elsewhere."""
        values: list[Any] = [value] * self.size if self.leads else []
        if self.size > 1:
            dist.gather_object(value, values or None, group=self.group, group_dst=0)
        return values

    def from_leader[T](self, value: T) -> T:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]

    def raise_any(self, problem: str | None) -> None:
        """Raise on every rank if one has a problem."""
        for found in filter(None, self.everyones(problem)):
            raise MegarlError(found)


@dataclass(frozen=True)
class Inventory:
    """Which rank holds which boxes, and the tensors that they add up to."""

    holdings: Holdings
    tensors: dict[str, Entry]

    @classmethod
    def collect(cls, ranks: Ranks, architecture: Architecture, shards: Sequence[Shard]) -> "Inventory":
        return cls.of(architecture, ranks.everyones([(box, dtype_name(view.dtype)) for box, view in shards]))

    @classmethod
    def of(cls, architecture: Architecture, held: Sequence[Sequence[tuple[Box, str]]]) -> "Inventory":
        """`held` has each rank's boxes with their types."""
        holdings = Holdings((box for box, _ in boxes) for boxes in held)
        for name, shape in architecture.hf_shapes.items():
            holdings.parts(Box.whole(name, shape))  # raises unless the ranks hold all of it
        dtypes = {box.name: dtype for boxes in held for box, dtype in boxes}
        shapes = architecture.hf_shapes.items()
        return cls(holdings, {name: Entry(name, dtypes[name], shape) for name, shape in shapes})

    @property
    def dtype(self) -> str:
        return self.tensors[EMBEDDING].dtype
