"""The gated delta net in Megatron."""

from typing import Any

import torch
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
from megatron.core.transformer import ModuleSpec
from torch import Tensor

from megarl.cpu import delta_rule
from megarl.learner.blocks.builder import BlockBuilder
from megarl.learner.layers import LayerParts
from megarl.learner.recurrence import along_sequences
from megarl.models.blocks.delta_net import DeltaNet


class PackedDeltaNet(GatedDeltaNet):
    """Megatron's delta net, on a micro-batch's prefix tree.

    Megatron's own pass knows only whole sequences, and waits for the device to check their lengths.
    """

    def __init__(self, *args: Any, most_tokens: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.most_tokens = most_tokens

    def forward_pre_attn_and_core_attn(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """All but the output projection: from [t, 1, hidden] to [P / cp, 1, this TP rank's values]."""
        projected, _ = self.in_proj(hidden_states)
        sections = self.in_proj_split_sections
        return along_sequences(self._mix, projected, sections, kwargs["packed_seq_params"], self.most_tokens)

    def _mix(self, projected: Tensor, bounds: Tensor) -> Tensor:
        """The convolution, the recurrence and the gated norm, of whole sequences and this rank's heads."""
        tokens, cp = len(projected), self.pg_collection.cp
        q, k, v, gate, beta, g = self.pre_gated_delta_rule(projected, 1, tokens, cp.size(), cp, bounds)
        output, _ = self.gated_delta_rule(q=q, k=k, v=v, g=g, beta=beta, cu_seqlens=bounds)
        return self._apply_gated_norm(output, gate).reshape(tokens, 1, -1)

    def _compute_gates(self, log_rate: Tensor, *others: Any) -> Any:
        # Megatron would round the exponential to the model's dtype, which SGLang and transformers do not.
        return super()._compute_gates(log_rate.float(), *others)


class OutputNorm(torch.nn.RMSNorm):
    """It multiplies by its weight, even where the model's other norms multiply by 1 + theirs."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)


class DeltaNetBuilder(BlockBuilder[DeltaNet]):
    symbol = "G"
    slot = "gdn_layer"

    def fields(self) -> dict[str, Any]:
        return {
            "linear_num_key_heads": self.block.key_heads,
            "linear_num_value_heads": self.block.value_heads,
            "linear_key_head_dim": self.block.key_dim,
            "linear_value_head_dim": self.block.value_dim,
            "linear_conv_kernel_dim": self.block.convolution,
            "gdn_kernel_backend": "fla",
        }

    def spec(self, parts: LayerParts) -> ModuleSpec:
        if self.config.run.device == "cpu":
            delta_rule.stand_in()
        submodules = GatedDeltaNetSubmodules(parts.column_after_norm, OutputNorm, parts.row)
        options = {"most_tokens": self.config.learner.max_tokens_per_microbatch}
        keys = {"input_layernorm.": "self_attention.in_proj.layer_norm_"}
        return parts.mixer_layer(parts.norm_before, ModuleSpec(PackedDeltaNet, options, submodules), keys)
