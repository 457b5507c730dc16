"""Routed experts and a gated shared one in Megatron."""

from typing import Any

from megarl.learner.blocks.experts import ExpertsBuilder


class GatedExpertsBuilder(ExpertsBuilder):
    def fields(self) -> dict[str, Any]:
        return super().fields() | {"moe_shared_expert_gate": True}
