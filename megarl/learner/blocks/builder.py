"""What an entry in the table of blocks gives: Megatron's symbol, config fields and spec for one kind."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from megatron.core.transformer import ModuleSpec

from megarl.config.schema import Config
from megarl.learner.layers import LayerParts
from megarl.models import Architecture
from megarl.models.blocks.block import Block


@dataclass(frozen=True)
class BlockBuilder[Kind: Block](ABC):
    """Tells Megatron how to build one block.

    Megatron has one config for the whole model, and one spec for each slot. So blocks of one kind must agree
    on both, and what varies by layer is a field with an entry for each of `architecture.blocks`.
    """

    symbol: ClassVar[str]  # in `HybridModel`'s pattern of layers
    slot: ClassVar[str]  # the field of `HybridStackSubmodules` that Megatron builds that symbol from

    block: Kind
    architecture: Architecture
    config: Config

    @property
    def uses_engine(self) -> bool:
        return self.config.learner.backend == "transformer_engine"

    @abstractmethod
    def fields(self) -> dict[str, Any]:
        """The fields of Megatron's config that decide what the block computes."""

    def tuning(self) -> dict[str, Any]:
        """The fields that decide only its speed and memory, which the `megatron` section may override."""
        return {}

    @abstractmethod
    def spec(self, parts: LayerParts) -> ModuleSpec:
        """The block's modules, from the back end's parts."""
