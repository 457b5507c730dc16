"""The MoE layer's experts."""

from collections.abc import Callable
from typing import Any


def stand_in() -> None:
    from sglang.srt.layers.moe import fused_moe_native

    fused_moe_native.moe_forward_native = _allow_remote_experts(fused_moe_native.moe_forward_native)


def _allow_remote_experts(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Let SGLang's torch MoE layer run under expert parallelism, where id -1 marks another rank's expert."""

    def wrapped(layer: Any, x: Any, topk: Any, config: Any) -> Any:
        weights, ids, _ = topk
        if ids.numel() == 0 or ids.min() >= 0:
            return forward(layer, x, topk, config)
        # One row per (token, choice); remote choices go to expert 0 with no weight.
        rows = ((weights * (ids >= 0)).reshape(-1, 1), ids.clamp(min=0).reshape(-1, 1), None)
        out = forward(layer, x.repeat_interleave(ids.shape[1], dim=0), rows, config)
        return out.view(*ids.shape, -1).sum(dim=1)

    return wrapped
