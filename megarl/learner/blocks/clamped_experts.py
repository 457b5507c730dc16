"""gpt-oss's experts in Megatron. Both back ends use ours, since its own cannot keep the files' row order."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from megarl.learner.blocks.experts import ExpertsBuilder
from megarl.learner.grouped_experts import GroupedExperts
from megarl.models.blocks.clamped_experts import ClampedExperts


class ClampedExpertsBuilder(ExpertsBuilder):
    def fields(self) -> dict[str, Any]:
        return super().fields() | {"add_bias_linear": True}

    def own_experts(self) -> Any:
        assert isinstance(self.block, ClampedExperts)
        return partial(GroupedExperts, activate=partial(_activate, self.block.limit))


def _activate(limit: float, alternating: Tensor) -> Tensor:
    gate, up = alternating[:, 0::2].clamp(max=limit), alternating[:, 1::2].clamp(-limit, limit)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)
