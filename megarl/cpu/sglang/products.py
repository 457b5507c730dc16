"""Matrix products with few rows, which is all that decoding has."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_ROWS = 128
_SMALL_WEIGHT = 1 << 16  # elements; below this the calls cost more than the arithmetic
_BLOCK = 1 << 20  # elements of a half-precision weight to widen at a time, so that they stay in the cache


def stand_in() -> None:
    from sglang.srt.layers.logits_processor import LogitsProcessor
    from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod

    UnquantizedLinearMethod.apply = lambda _, layer, x, bias=None: linear(x, layer.weight, bias)
    LogitsProcessor._compute_lm_head = _with_linear_head(LogitsProcessor._compute_lm_head)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, up to rounding, in the forms that a CPU's BLAS is fast at."""
    if weight.numel() < _SMALL_WEIGHT and weight.dtype == torch.float32:
        return F.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1]).float()
    if weight.dtype == torch.float32:
        out = _times_transposed(rows, weight)
    else:  # most CPUs have no half-precision arithmetic, and torch's emulation is several times slower
        blocks = weight.split(max(_BLOCK // weight.shape[1], 1))
        out = torch.cat([_times_transposed(rows, block.float()) for block in blocks], dim=1)
    if bias is not None:
        out += bias
    return out.to(x.dtype).contiguous().view(*x.shape[:-1], len(weight))


def _times_transposed(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. For few rows, oneDNN with the weight as its left operand streams that fastest."""
    rows = len(x)
    if rows > _FEW_ROWS:
        return x @ weight.T
    padding = -rows % (2 if rows <= 2 else 4 if rows <= 4 else 8)  # it has no fast kernel for the rest
    padded = F.pad(x, (0, 0, 0, padding)) if padding else x
    return torch.ops.mkldnn._linear_pointwise(weight, padded, None, "none", [], "").T[:rows]


def _with_linear_head(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    from sglang.srt.layers.logits_processor import should_apply_lm_head_quant_method

    @functools.wraps(stock)
    def compute(self: Any, hidden: Tensor, head: Any, *args: Any, **kwargs: Any) -> Tensor:
        quantized = should_apply_lm_head_quant_method(head, getattr(head, "quant_method", None))
        if quantized or hasattr(head, "apply_lora"):
            return stock(self, hidden, head, *args, **kwargs)
        return linear(hidden.float() if self.use_fp32_lm_head else hidden, head.weight)

    return compute
