"""The experts of a MoE layer: each is applied once, to all the tokens that chose it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.cpu.sglang.products import linear_by_expert


def _gated(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    def activate(x: Tensor, _: Any) -> Tensor:
        gate, up = x.chunk(2, dim=1)
        return function(gate) * up

    return activate


def _swiglu(x: Tensor, config: Any) -> Tensor:
    if config.gemm1_alpha is None:
        return _gated(F.silu)(x, config)
    from sglang.srt.layers.moe.fused_moe_native import swiglu_gpt_oss_sigmoid_alpha

    return swiglu_gpt_oss_sigmoid_alpha(x, config.gemm1_alpha, config.gemm1_clamp_limit)


# By SGLang's name. Each takes the first product and the layer's `MoeRunnerConfig`. A family may add its own.
ACTIVATIONS: dict[str, Callable[[Tensor, Any], Tensor]] = {"silu": _swiglu, "gelu": _gated(F.gelu)}


def stand_in() -> None:
    from sglang.srt.layers.moe import fused_moe_native

    fused_moe_native.moe_forward_native = apply_experts


def apply_experts(layer: Any, x: Tensor, topk: Any, config: Any) -> Tensor:
    """The weighted sum over each token's experts on this rank. Id -1 marks another rank's expert."""
    if config.apply_router_weight_on_input or config.activation not in ACTIVATIONS:
        raise NotImplementedError(
            f"on a CPU, experts must weight their output and use one of {[*ACTIVATIONS]}"
        )
    weights, ids, _ = topk  # [tokens, top-k]
    remote, *counts = (ids.flatten() + 1).bincount(minlength=1).tolist()
    choices = ids.flatten().argsort(stable=True)  # sorted by expert
    if not counts:
        return torch.zeros_like(x)
    tokens = choices[remote:] // ids.shape[1]
    hidden = linear_by_expert(
        x.index_select(0, tokens), counts, layer.w13_weight, getattr(layer, "w13_weight_bias", None)
    )
    hidden = ACTIVATIONS[config.activation](hidden, config)
    outputs = linear_by_expert(hidden, counts, layer.w2_weight, getattr(layer, "w2_weight_bias", None))
    local = ids >= 0
    rows = choices.argsort().view_as(ids)[local] - remote  # where each choice's output is
    offsets = F.pad(local.sum(dim=1).cumsum(0), (1, -1))
    sums = F.embedding_bag(
        rows, outputs.float(), offsets, mode="sum", per_sample_weights=weights[local].float()
    )
    return sums.to(x.dtype)
