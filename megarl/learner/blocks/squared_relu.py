"""MLPs without a gate in Megatron."""

from typing import Any

from megatron.core.activations import squared_relu

from megarl.learner.blocks.dense_mlp import DenseMLPBuilder
from megarl.learner.blocks.experts import ExpertsBuilder

_FIELDS = {"gated_linear_unit": False, "activation_func": squared_relu}


class SquaredReluMLPBuilder(DenseMLPBuilder):
    def fields(self) -> dict[str, Any]:
        return super().fields() | _FIELDS


class SquaredReluExpertsBuilder(ExpertsBuilder):
    def fields(self) -> dict[str, Any]:
        return super().fields() | _FIELDS
