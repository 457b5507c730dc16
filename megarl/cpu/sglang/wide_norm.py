"""MiniMax-M2's norms across heads. SGLang sums the first result over its ranks, and then calls the second."""

import torch
from sglang.srt.models import minimax_m2
from torch import Tensor


def stand_in() -> None:
    vars(minimax_m2).update(rms_sumsq_serial=_mean_squares, rms_apply_serial=_normalise)


def _mean_squares(q: Tensor, k: Tensor) -> Tensor:
    return torch.stack([x.float().square().mean(-1, keepdim=True) for x in (q, k)])


def _normalise(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, squares: Tensor, ranks: int, eps: float
) -> list[Tensor]:
    operands = zip((q, k), (q_weight, k_weight), squares, strict=True)
    return [(x * (total / ranks + eps).rsqrt() * weight).to(x.dtype) for x, weight, total in operands]
