"""DeepSeek-V4's experts in Megatron."""

from typing import Any

from megarl.learner.blocks.experts import ExpertsBuilder
from megarl.models.blocks.limited_experts import LimitedExperts


class LimitedExpertsBuilder(ExpertsBuilder):
    def fields(self) -> dict[str, Any]:
        assert isinstance(self.block, LimitedExperts)
        return super().fields() | {
            "activation_func_clamp_value": self.block.limit,
            "moe_num_hash_layers": self.architecture.num_layers - len(self.architecture.moe_layers),
            "hash_moe_vocab_size": self.architecture.vocab_size,
        }
