"""Which of a model's matrices get a LoRA adapter, and how those lie in Megatron's fused layers.

Megatron keeps several published matrices in one layer, such as q, k and v. Each still has factors of its own,
as in PEFT. They take one *slot* each, and a row of the layer that is not a target has none:

    targets q_proj, v_proj      rows of linear_qkv    q q k v q q k v
                                their slots           0 0 - 1 0 0 - 1
"""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from megarl.config.lora import LoraConfig
from megarl.models.architecture import Architecture
from megarl.models.tensors import TensorLayout


@dataclass(frozen=True)
class AdaptedLayer:
    """One of Megatron's linear layers, or one matrix of all a layer's experts, that has an adapter."""

    key: str  # of its weight in a checkpoint, without any section
    layouts: dict[str, TensorLayout]  # by key: one, or one for each section
    slots: dict[str, int]  # by the published name of each target in it

    @property
    def slot_count(self) -> int:
        return max(self.slots.values()) + 1

    def factor_sizes(self, rank: int) -> tuple[int, int]:
        """The number of values in A [experts, slots x rank, in], and in B [experts, out, rank]."""
        *experts, _, columns = next(iter(self.layouts.values())).shape
        rows = sum(math.prod(layout.shape[:-1]) for layout in self.layouts.values())
        return math.prod(experts) * self.slot_count * rank * columns, rows * rank


def layer_key(key: str) -> str:
    """The key of a weight without its section: `in_proj.weight` for `in_proj.weight.query`."""
    return key.partition(".weight")[0] + ".weight"


def adapted_layers(architecture: Architecture, lora: LoraConfig) -> dict[str, AdaptedLayer]:
    """The layers that have a target, by key. Without LoRA there is none."""
    return _adapted_layers(architecture, tuple(lora.targets or ["*"])) if lora.rank else {}


def adaptable_names(architecture: Architecture) -> Iterator[str]:
    """The published names of all matrices that can be targets."""
    return (name for layer in _adapted_layers(architecture, ("*",)).values() for name in layer.slots)


def is_target(name: str, pattern: str) -> bool:
    """Whether a shell pattern matches a matrix's name, or its end from some dot on, without `.weight`."""
    return fnmatchcase("." + name.removesuffix(".weight"), "*." + pattern.removesuffix(".weight"))


@functools.lru_cache(maxsize=4)
def _adapted_layers(architecture: Architecture, patterns: tuple[str, ...]) -> dict[str, AdaptedLayer]:
    sections: dict[str, dict[str, TensorLayout]] = {}
    for key, layout in architecture.megatron_tensors.items():
        if (placed := architecture.block_of(key)) and placed.block.takes_adapter(key):
            sections.setdefault(layer_key(key), {})[key] = layout
    layers = {}
    for key, layouts in sections.items():
        names = dict.fromkeys(part.box.name for layout in layouts.values() for part in layout.parts)
        kinds: dict[str, int] = {}  # the same matrix of each expert has the same slot
        slots = {
            name: kinds.setdefault(re.sub(r"experts\.\d+\.", "", name), len(kinds))
            for name in names
            if any(is_target(name, pattern) for pattern in patterns)
        }
        if slots:
            layers[key] = AdaptedLayer(key, layouts, slots)
    return layers


def row_slots(layer: AdaptedLayer, key: str) -> Iterator[tuple[tuple[slice, ...], int]]:
    """For each target's rows in the section `key`: their index in it, without the columns, and their slot."""
    for part in layer.layouts[key].parts:
        if (slot := layer.slots.get(part.box.name)) is not None:
            _, start, shape = part.region
            yield tuple(slice(at, at + n) for at, n in zip(start[:-1], shape[:-1], strict=True)), slot
