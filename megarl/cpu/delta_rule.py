"""Plain torch in place of the kernels that Megatron's delta net takes from flash-linear-attention.

Operands are [1, tokens, ...], and hold sequences end to end. `cu_seqlens` has their bounds.
"""

import math
from typing import Any

import torch
from megatron.core.ssm.gated_delta_net import common, gdn
from torch import Tensor
from torch.nn.functional import pad, silu

_LONGEST_CHUNK = 64


def stand_in() -> None:
    vars(common).update(HAVE_FLA=True, l2norm=common.torch_l2norm)
    vars(gdn).update(causal_conv1d=causal_conv1d, chunk_gated_delta_rule=chunk_gated_delta_rule)


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, cu_seqlens: Tensor, **unused: Any
) -> tuple[Tensor, None]:
    """Convolve each channel with its row of `weight` [channels, width], within sequences. Then SiLU."""
    tokens, inputs = x.shape[1], x.float()
    position = torch.arange(tokens) - cu_seqlens[:-1].repeat_interleave(cu_seqlens.diff())
    total = inputs * weight[:, -1] + (0 if bias is None else bias)
    for lag in range(1, weight.shape[1]):
        earlier = pad(inputs, (0, 0, lag, 0))[:, :tokens]
        total = total + torch.where(position[:, None] >= lag, earlier, 0) * weight[:, -1 - lag]
    return silu(total).to(x.dtype), None


def chunk_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, cu_seqlens: Tensor
) -> tuple[Tensor, None]:
    """Megatron's torch rule takes only a rectangular batch. So sequences of similar length go together."""
    starts, lengths = cu_seqlens[:-1].long(), cu_seqlens.diff().long()
    classes, outputs, places = lengths.float().log2().ceil(), [], []
    for members in (classes == each for each in classes.unique()):
        longest = int(lengths[members].max())
        steps, last = torch.arange(longest), lengths[members, None] - 1
        # A shorter sequence repeats its last token, which causality hides from the others.
        rows, real = starts[members, None] + steps.minimum(last), steps <= last  # [sequences, longest]
        chunk = min(math.isqrt(longest), _LONGEST_CHUNK)  # it loops within a chunk, and then over chunks
        operands = (x[0, rows] for x in (q, k, v, g, beta))
        outputs.append(gdn.torch_chunk_gated_delta_rule(*operands, chunk_size=chunk)[0][real])
        places.append(rows[real])
    return torch.cat(outputs)[torch.cat(places).argsort()][None], None
