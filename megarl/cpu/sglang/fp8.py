"""Block-FP8 weights, loaded as on an H100, and dequantised for each product.

A GPU also rounds each product's input to FP8. `MEGARL_FP8_ACTIVATIONS=1` does so here too. Without it, a
server equals transformers on the dequantised weights.
"""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.cpu.sglang.products import linear

_LARGEST_CODE = 448.0


def stand_in() -> None:
    from sglang.srt.layers import linear as linears
    from sglang.srt.layers import parameter
    from sglang.srt.layers.moe.fused_moe_triton import layer
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
    from sglang.srt.layers.quantization import fp8, fp8_utils
    from sglang.srt.model_executor import model_runner
    from sglang.srt.models.deepseek_common import deepseek_weight_loader as latent

    fp8_utils.triton_w8a8_block_fp8_linear, fused_moe.fused_experts = _linear, _experts
    fp8.Fp8Config.get_supported_act_dtypes = lambda _: [torch.bfloat16, torch.float16, torch.float32]
    # A GPU's loaders: shares are not padded, and latent attention's two matrices are dequantised by block.
    fp8._is_cpu = linears._is_cpu = parameter._is_cpu = layer._is_cpu = False
    pad = model_runner.adjust_config_with_unaligned_cpu_tp
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, load, *_, **__: pad(config, load, 1)
    latent._is_cuda, dequantise = True, latent.block_quant_dequant
    dtype = getattr(torch, os.environ["MEGARL_SERVER_DTYPE"])
    latent.block_quant_dequant = lambda *args: dequantise(*args[:3], dtype)


def _linear(
    input: Tensor, weight: Tensor, block_size: list[int], weight_scale: Tensor, bias: Any = None, **_: Any
) -> Tensor:
    factors = weight_scale.repeat_interleave(block_size[0], 0).repeat_interleave(block_size[1], 1)
    dequantised = weight.float() * factors[: weight.shape[0], : weight.shape[1]]
    return linear(_rounded(input, block_size[1]), dequantised, bias).to(input.dtype)


def _experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_output: Any,
    *,
    w1_scale: Tensor,
    w2_scale: Tensor,
    block_shape: list[int],
    w2_block_shape: list[int] | None = None,
    **_: Any,
) -> Tensor:
    """Id -1 marks another rank's expert. On a CPU the model itself applies `routed_scaling_factor`."""
    (weights, ids, *_rest), out = topk_output, torch.zeros(hidden_states.shape)
    for expert in ids[ids >= 0].unique().tolist():
        rows, slots = (ids == expert).nonzero(as_tuple=True)
        gate, up = _linear(hidden_states[rows], w1[expert], block_shape, w1_scale[expert]).chunk(2, -1)
        down = _linear(F.silu(gate) * up, w2[expert], w2_block_shape or block_shape, w2_scale[expert])
        out.index_add_(0, rows, down.float() * weights[rows, slots, None])
    return out.to(hidden_states.dtype)


def _rounded(x: Tensor, group: int) -> Tensor:
    """The input as a GPU sees it, with one scale for each token and each `group` of its columns."""
    if os.environ.get("MEGARL_FP8_ACTIVATIONS") != "1":
        return x
    groups = x.float().unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / _LARGEST_CODE
    codes = (groups / scales).clamp(-_LARGEST_CODE, _LARGEST_CODE).to(torch.float8_e4m3fn)
    return (codes.float() * scales).flatten(-2)
