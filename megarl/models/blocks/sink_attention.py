"""gpt-oss's attention, which has sinks, a bias on its output and perhaps a window."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megarl.config.learner import ParallelConfig
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.sizes import ServerRanks
from megarl.models.tensors import TensorLayout, whole

_OUTPUT_BIAS = "self_attention.linear_proj.bias"


@dataclass(frozen=True)
class SinkAttention(Attention):
    """A sink is one more key for each head, with a learned score and no value: a way to attend to nothing."""

    window: int | None = None  # the positions that a query sees, counting its own; None: all

    def tensors(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        return super().tensors(layer, hidden) | {
            _OUTPUT_BIAS: whole(f"{layer}self_attn.o_proj.bias", hidden),
            "self_attention.core_attention.softmax_offset": whole(f"{layer}self_attn.sinks", self.heads),
        }

    def learner_pieces(self, key: str, parallel: ParallelConfig, backend: str) -> int:
        return 1 if key.endswith(_OUTPUT_BIAS) else super().learner_pieces(key, parallel, backend)

    def server_share(self, key: str, server: ServerRanks) -> float:
        return 1 if key.endswith(_OUTPUT_BIAS) else super().server_share(key, server)

    def mixing_multiply_adds(self, lengths: NDArray[np.float64]) -> float:
        beyond = np.maximum(lengths - (self.window or np.inf), 0)
        return super().mixing_multiply_adds(lengths) - super().mixing_multiply_adds(beyond)
