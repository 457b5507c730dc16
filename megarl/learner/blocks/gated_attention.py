"""Attention with an output gate in Megatron."""

from typing import Any

from megarl.learner.blocks.attention import AttentionBuilder


class GatedAttentionBuilder(AttentionBuilder):
    def fields(self) -> dict[str, Any]:
        return super().fields() | {"attention_output_gate": True}
