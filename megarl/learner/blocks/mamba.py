"""Mamba-2 in Megatron."""

from typing import Any

import torch
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules
from megatron.core.transformer import ModuleSpec
from torch import Tensor

from megarl.cpu import mamba_scan
from megarl.learner.blocks.builder import BlockBuilder
from megarl.learner.layers import LayerParts
from megarl.learner.recurrence import along_sequences
from megarl.models.blocks.mamba import Mamba


class PackedMamba(MambaMixer):
    """Megatron's Mamba mixer, on a micro-batch's prefix tree."""

    def __init__(self, *args: Any, most_tokens: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.most_tokens = most_tokens
        self.norm.eps = self.config.layernorm_epsilon  # Megatron fixes it at 1e-5
        for weight in (self.A_log, self.D):  # as all other weights, and not in float32
            weight.data = weight.data.to(self.config.params_dtype)

    def forward(self, hidden_states: Tensor, *, packed_seq_params: Any, **unused: Any) -> Any:
        projected, _ = self.in_proj(hidden_states)
        sections = self.in_proj.weight.partition_sizes
        mixed = along_sequences(self._mix, projected, sections, packed_seq_params, self.most_tokens)
        return self.out_proj(self.norm(mixed))

    def _mix(self, projected: Tensor, bounds: Tensor) -> Tensor:
        """The convolution, the scan and the gate, of whole sequences and this rank's heads."""
        own, tokens = self.cp, len(projected)  # `own` has this CP rank's share of each weight
        sequence = torch.repeat_interleave(bounds.diff(), output_size=tokens).int()
        mixed = self.split_conv1d_scan(
            projected.view(1, tokens, -1),
            own.get_conv1d_weight().squeeze(1),
            own.get_conv1d_bias(),
            own.get_dt_bias().float(),
            -own.get_A_log().float().exp(),
            D=own.get_D().float(),
            ngroups=own.ngroups_local_tpcp,
            seq_idx=sequence[None],
        )
        return mixed.view(tokens, 1, -1)


class MambaBuilder(BlockBuilder[Mamba]):
    symbol = "M"
    slot = "mamba_layer"

    def fields(self) -> dict[str, Any]:
        return {
            "mamba_num_heads": self.block.heads,
            "mamba_head_dim": self.block.head_dim,
            "mamba_num_groups": self.block.groups,
            "mamba_state_dim": self.block.state_dim,
        }

    def spec(self, parts: LayerParts) -> ModuleSpec:
        if self.config.run.device == "cpu":
            mamba_scan.stand_in()
        options = {
            "most_tokens": self.config.learner.max_tokens_per_microbatch,
            "d_conv": self.block.convolution,
        }
        submodules = MambaLayerSubmodules(
            norm=parts.norm_before,
            mixer=ModuleSpec(PackedMamba, options, MambaMixerSubmodules(parts.column_after_norm, parts.row)),
            mamba_bda=parts.add_residual,
            sharded_state_dict_keys_map={"norm.": "mixer.in_proj.layer_norm_"},
        )
        return ModuleSpec(MambaLayer, submodules=submodules)
