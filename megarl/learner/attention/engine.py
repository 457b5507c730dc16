"""The `transformer_engine` back end's core attention: Megatron's, extended to prefix trees."""

import enum
from typing import Any

from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megarl.learner.attention.varlen import VarlenCall, attend_in_calls


class _MaskType(enum.Enum):
    """Megatron passes a mask type's name on to Transformer Engine, and its own enum lacks this one."""

    padding_causal_bottom_right = enum.auto()


class EngineAttention(TEDotProductAttention):
    """Runs Transformer Engine's kernels on a tree's pieces, and as Megatron does where nothing is shared."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Attend: from queries, keys and values of [rows, heads, width] to [rows, heads x width]."""
        packed = kwargs["packed_seq_params"]
        if not packed.shared and (self.cp_group is None or self.config.softmax_type == "vanilla"):
            return super().forward(query, key, value, *args, **kwargs)
        # Ring attention takes neither trees nor sinks. So all keys are gathered, and the kernel sees no CP.
        key, value = packed.tree.all_gather(key), packed.tree.all_gather(value)
        ring = self.cp_group, self.cp_global_ranks, self.cp_stream, self.cp_comm_type
        self.set_context_parallel_group(None, None, None, self.cp_comm_type)
        try:
            return attend_in_calls(self._kernel, packed.calls, query, key, value)
        finally:
            self.set_context_parallel_group(*ring)

    def _kernel(self, query: Tensor, key: Tensor, value: Tensor, call: VarlenCall) -> Tensor:
        pieces = PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=call.query_bounds,
            cu_seqlens_kv=call.key_bounds,
            cu_seqlens_q_padded=call.query_bounds,
            cu_seqlens_kv_padded=call.key_bounds,
            max_seqlen_q=call.most_queries,
            max_seqlen_kv=call.most_keys,
            pad_between_seqs=False,
        )
        mask_type = _MaskType.padding_causal_bottom_right
        return super().forward(query, key, value, None, mask_type, packed_seq_params=pieces)
