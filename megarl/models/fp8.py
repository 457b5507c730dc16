"""Which of a model's tensors an FP8 server holds quantised: the one list that learner and server share.

A quantised matrix is e4m3 codes, and a float32 scale for each block of 128 x 128. A server can hold a layer
that way only if each of its ranks gets whole blocks, so the list depends on the server's layout.
"""

import math
from functools import cached_property
from typing import Any

from megarl.models.architecture import Architecture
from megarl.models.blocks.block import FP8_BLOCK
from megarl.models.blocks.sizes import ServerRanks


def scale_name(name: str) -> str:
    """The tensor that has a quantised one's scales."""
    return f"{name}_scale_inv"


def scale_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], *(math.ceil(size / FP8_BLOCK) for size in shape[-2:]))


class Fp8Tensors:
    """The quantised tensors of a model on servers of one layout. The blocks say what each can quantise."""

    def __init__(self, architecture: Architecture, server: ServerRanks) -> None:
        self._architecture = architecture
        self.keys: set[str] = set()  # of `Architecture.megatron_tensors`
        self.unquantised: list[str] = []  # SGLang's modules that must be told to stay in the model's dtype
        for index, (number, block) in enumerate(architecture.blocks):
            for module, keys, shares in block.fp8_layers(server):
                if keys and not any(size % FP8_BLOCK for size in (*shares, architecture.hidden_size)):
                    self.keys |= {f"decoder.layers.{index}.{key}" for key in keys}
                else:
                    self.unquantised.append(f"layers.{number}.{module}")

    @cached_property
    def names(self) -> dict[str, bool]:
        """Their published names, each with whether it belongs to the routed experts."""
        layouts = self._architecture.megatron_tensors
        return {part.box.name: ".experts.experts." in key for key in self.keys for part in layouts[key].parts}

    @property
    def server_config(self) -> dict[str, Any]:
        """The `quantization_config` for a server's config.json."""
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
            "ignored_layers": self.unquantised,
        }
