"""RoPE for shared prefixes: each row gets the angles of its position in its own sequences.

Megatron takes a prefix tree's rows for one long sequence, and looks up row i's angles at place i of a table.
So the table is reordered wherever one is made: once for the decoder, or in each layer of latent attention.
"""

from typing import Any

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding
from torch import Tensor


def rotate_by_position(model: torch.nn.Module) -> None:
    """Make all of a model's RoPE tables follow `PackedSequences.rope_positions`."""
    for module in model.modules():
        if isinstance(module, RotaryEmbedding):
            _ReorderedTable(module)


class _ReorderedTable:
    """Hooks on one module. Only `get_rotary_seq_len` is shown the micro-batch, just before each call."""

    def __init__(self, rotary: Any) -> None:
        self._length, self._positions = rotary.get_rotary_seq_len, None
        rotary.get_rotary_seq_len = self._note_positions
        rotary.register_forward_hook(self._reorder)

    def _note_positions(self, context: Any, decoder: Any, hidden: Any, config: Any, packed: Any) -> int:
        self._positions = packed.rope_positions
        return self._length(context, decoder, hidden, config, packed)

    def _reorder(self, rotary: Any, args: Any, output: Tensor | tuple[Tensor, float]) -> Any:
        if self._positions is None:
            return output
        if isinstance(output, tuple):  # YaRN also returns its amplitude
            return output[0].index_select(0, self._positions), output[1]
        return output.index_select(0, self._positions)
