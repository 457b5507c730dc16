"""Attention with sinks and windows in Megatron."""

from typing import Any

from megarl.learner.blocks.attention import AttentionBuilder
from megarl.models.blocks.sink_attention import SinkAttention


class SinkAttentionBuilder(AttentionBuilder):
    def fields(self) -> dict[str, Any]:
        blocks = (block for _, block in self.architecture.blocks)
        windows = [block.window if isinstance(block, SinkAttention) else None for block in blocks]
        fields = super().fields() | {"softmax_type": "learnable", "add_bias_linear": True}
        if window := max(filter(None, windows), default=None):
            fields |= {
                "window_size": (window - 1, 0),
                "window_attn_skip_freq": [int(bool(w)) for w in windows],
            }
        return fields
