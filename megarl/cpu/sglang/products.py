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
    out = _times_transposed(x.reshape(-1, x.shape[-1]).float(), weight)
    if bias is not None:
        out += bias
    return out.to(x.dtype).contiguous().view(*x.shape[:-1], len(weight))


def linear_by_expert(x: Tensor, counts: list[int], weights: Tensor, biases: Tensor | None) -> Tensor:
    """Linear layer e, applied to the next `counts[e]` rows of x."""
    groups = zip(x.float().split(counts), weights, counts, strict=False)  # the last experts may have no count
    out = torch.cat([_times_transposed(rows, weight) for rows, weight, count in groups if count])
    if biases is not None:
        out += biases[: len(counts)].repeat_interleave(torch.tensor(counts), dim=0)
    return out.to(x.dtype)


def _times_transposed(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T in float32. For few rows, BLAS streams the weight fastest as its left operand."""
    if weight.dtype != torch.float32:  # most CPUs lack half precision, and torch's emulation is far slower
        blocks = weight.split(max(_BLOCK // weight.shape[1], 1))
        return torch.cat([_times_transposed(x, block.float()) for block in blocks], dim=1)
    return F.linear(x, weight) if x.shape[0] > _FEW_ROWS else F.linear(weight, x).t()


def _with_linear_head(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    from sglang.srt.layers.logits_processor import should_apply_lm_head_quant_method

    @functools.wraps(stock)
    def compute(self: Any, hidden: Tensor, head: Any, *args: Any, **kwargs: Any) -> Tensor:
        quantized = should_apply_lm_head_quant_method(head, getattr(head, "quant_method", None))
        if quantized or hasattr(head, "apply_lora"):
            return stock(self, hidden, head, *args, **kwargs)
        return linear(hidden.float() if self.use_fp32_lm_head else hidden, head.weight)

    return compute
