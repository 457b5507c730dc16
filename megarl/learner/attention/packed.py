"""The `torch` back end's core attention, in place of Megatron's, which takes neither packing nor CP."""

import inspect
from typing import Any

import torch
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer.utils import is_layer_window_attention, make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from megarl.learner.attention.tiles import TiledAttention
from megarl.learner.attention.varlen import VarlenCall, attend_in_calls

# Before torch 2.12 the kernel takes fewer key-value heads without being told.
_GROUPED_QUERIES: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


class PackedAttention(torch.nn.Module):
    """Causal attention over a micro-batch's rows. Under CP it gathers the keys and values of all ranks.

    Like Transformer Engine's, it takes a sliding window and learned sinks from Megatron's config.
    """

    def __init__(
        self, config: Any, layer_number: int, pg_collection: Any, softmax_scale: float, **unused: Any
    ) -> None:
        super().__init__()
        self.scale, self._tp_group = softmax_scale, pg_collection.tp
        windowed = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        self.window: int | None = config.window_size[0] + 1 if windowed else None
        self.softmax_offset: Tensor | None = None  # [heads / tp], the sinks, under Megatron's name
        if config.softmax_type == "learnable":
            heads = config.num_attention_heads // config.tensor_model_parallel_size
            self.softmax_offset = torch.nn.Parameter(torch.zeros(heads, dtype=config.params_dtype))
            set_tensor_model_parallel_attributes(self.softmax_offset, is_parallel=True, dim=0, stride=1)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Attend: from queries, keys and values of [rows, heads, width] to [rows, heads x width]."""
        packed = kwargs["packed_seq_params"]
        key, value = packed.tree.all_gather(key), packed.tree.all_gather(value)
        if self.softmax_offset is None and _flash_attention_takes(query):
            return attend_in_calls(self._flash_attention, packed.calls, query, key, value).flatten(1)
        attention = TiledAttention(packed.tree, packed.tiles, self.scale, self.window)
        return attention(query, key, value, self.softmax_offset).flatten(1)

    def _flash_attention(self, query: Tensor, key: Tensor, value: Tensor, call: VarlenCall) -> Any:
        # FlashAttention aligns its mask to the lower right. cuDNN does not, and torch does not choose it
        # unless queries and keys have one and the same tensor of bounds.
        bounds = call.query_bounds, call.key_bounds, call.most_queries, call.most_keys
        window = (-1 if self.window is None else self.window - 1, 0)
        return varlen_attn(
            query, key, value, *bounds, scale=self.scale, window_size=window, **_GROUPED_QUERIES
        )

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: dict[str, Any]) -> Any:
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"softmax_offset": 0},
            sharded_offsets,
            tp_group=self._tp_group,
            dp_cp_group=metadata["dp_cp_group"],
        )


def _flash_attention_takes(query: Tensor) -> bool:
    """Whether torch's kernel takes this device, dtype and head size. Megatron pads values to that size."""
    fits = query.dtype != torch.float32 and query.shape[2] % 8 == 0 and query.shape[2] <= 256
    return fits and query.is_cuda and torch.cuda.get_device_capability(query.device) >= (8, 0)
