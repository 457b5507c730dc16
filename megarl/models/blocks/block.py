"""What each kind of block states about itself, so that no other code needs to know the kinds.

A block is a norm, a function and a residual connection: attention, say, or an MLP. Most layers have two.
How Megatron builds a kind is in `megarl/learner/blocks/`, since nothing here may import torch.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megarl.config.learner import ParallelConfig
from megarl.models.blocks.sizes import CacheSize, Footprint, PassSizes, ServerRanks
from megarl.models.tensors import TensorLayout

FP8_BLOCK = 128  # the rows and the columns that share a scale


class Fp8Layer(NamedTuple):
    """Linear layers that a server quantises together, or not at all."""

    module: str  # SGLang's name for them within a layer
    keys: tuple[str, ...] = ()  # their weights; none if they are never quantised
    shares: tuple[float, ...] = ()  # the sizes on one rank that must be whole blocks


class GpuPackage(NamedTuple):
    """A package whose kernels the learner needs for a block, on a GPU only."""

    title: str
    module: str
    extra: str  # the extra of megarl that installs it


@dataclass(frozen=True)
class Block(ABC):
    """A block's sizes, and what follows from them.

    A `key` is Megatron's name for a tensor within the block, such as `mlp.linear_fc1.weight`.
    """

    unshareable: ClassVar[str | None] = None  # what to call the kind, if it cannot share prefixes
    latent: ClassVar[bool] = False  # Megatron and SGLang treat a model that has it as one with MLA
    contiguous: ClassVar[bool] = False  # a CP rank needs one run of rows, in place of a zigzag's chunks
    loaded_together: ClassVar[bool] = False  # a server must get all its tensors in one call
    gpu_packages: ClassVar[tuple[GpuPackage, ...]] = ()
    refused_fields: ClassVar[dict[str, str]] = {}  # switches of the `megatron` section that it rules out: why

    @property
    def continues_stage(self) -> str | None:
        """Why its layer cannot be the first of a pipeline stage, if it cannot."""
        return None

    @abstractmethod
    def tensors(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        """Each tensor's layout, by key. `layer` begins the Hugging Face names, as `model.layers.3.` does."""

    def spellings(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        """The layouts of tensors that a file may hold in place of the published ones, by their names."""
        return {}

    def is_trained(self, key: str) -> bool:
        """Whether a tensor can have a gradient at all."""
        return True

    def takes_adapter(self, key: str) -> bool:
        """Whether a tensor can be a target of LoRA: the weight of a linear layer that is called as one."""
        return self.is_trained(key) and bool(
            re.search(r"\.(linear_\w+|in_proj|out_proj)\.weight(\.\w+)?$", key)
        )

    @abstractmethod
    def learner_problems(self, parallel: ParallelConfig) -> Iterator[str]:
        """Yield each reason why the learner cannot divide the block in this layout."""

    @abstractmethod
    def server_problems(self, server: ServerRanks) -> Iterator[str]:
        """Yield each reason why a server cannot divide the block among its ranks."""

    def learner_pieces(self, key: str, parallel: ParallelConfig, backend: str) -> int:
        """The number of pieces into which the learner's ranks cut a tensor."""
        return 1 if "norm" in key else parallel.tp

    @abstractmethod
    def server_share(self, key: str, server: ServerRanks) -> float:
        """The share of a tensor that one rank of a server holds."""

    def fp8_layers(self, server: ServerRanks) -> list[Fp8Layer]:
        """All of the block's layers that SGLang would quantise. None are listed if it cannot be FP8."""
        return []

    def fp8_problems(self, server: ServerRanks) -> Iterator[str]:
        """Yield each reason why a server of this layout cannot hold the block in FP8."""
        if not self.fp8_layers(server):
            yield f"megarl cannot serve this family's {type(self).__name__} in FP8; set it to null"

    @abstractmethod
    def footprint(self, sizes: PassSizes) -> Footprint:
        """The activations of one micro-batch on a learner rank, with the block's input and its norm."""

    def workspace(self, sizes: PassSizes) -> float:
        """The bytes that the block leaves allocated between micro-batches."""
        return 0

    def cache(self, server: ServerRanks) -> CacheSize:
        """What one rank of a server keeps for the block, besides its weights."""
        return CacheSize()

    def token_multiply_adds(self, hidden: int) -> float:
        """The multiply-adds of one token with the block's matrices, in the forward pass."""
        shapes = (layout.shape for layout in self.tensors("", hidden).values())
        return sum(math.prod(shape) for shape in shapes if len(shape) > 1)

    def mixing_multiply_adds(self, lengths: NDArray[np.float64]) -> float:
        """The further multiply-adds that pass information along sequences of these lengths."""
        return 0


def undivided(parallel: ParallelConfig, key: str, sizes: dict[str, int]) -> Iterator[str]:
    """Yield a problem for each of the model's named `sizes` that `parallel.KEY` does not divide."""
    ranks = getattr(parallel, key)
    for what, size in sizes.items():
        if size % ranks:
            yield f"parallel.{key} is {ranks}, which does not divide the model's {what}, {size}"


def causal_pairs(lengths: NDArray[np.float64]) -> float:
    """The pairs of a query and a key that causal attention scores."""
    return float((lengths * (lengths + 1) / 2).sum())
