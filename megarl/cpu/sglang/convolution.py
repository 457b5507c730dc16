"""The short causal convolution before a recurrence. A request's slot keeps its last inputs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


def stand_in() -> None:
    import sgl_kernel.mamba

    vars(sgl_kernel.mamba).update(causal_conv1d_fn_cpu=prefill, causal_conv1d_update_cpu=decode)


def prefill(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    has_initial_state: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    **unused: Any,
) -> Tensor:
    """Convolve requests that lie end to end in `x` [channels, tokens]. A slot is [channels, width - 1]."""
    slots, bounds, kept = cache_indices.long(), query_start_loc.long(), weight.shape[1] - 1
    # Each request's past goes before its tokens, so that one pass over the whole serves all requests.
    room = kept * torch.arange(len(slots))
    places = torch.arange(int(bounds[-1])) + (room + kept).repeat_interleave(bounds.diff())
    past, future = ((each + room)[:, None] + torch.arange(kept) for each in (bounds[:-1], bounds[1:]))
    joined = x.new_empty(len(places) + kept * len(slots), len(x))
    joined[places] = x.T[: len(places)]
    joined[past] = torch.where(has_initial_state[:, None, None], conv_states[slots], 0).mT.to(x.dtype)
    conv_states[slots] = joined[future].mT.to(conv_states.dtype)
    output = torch.zeros_like(x.T, memory_format=torch.contiguous_format)
    output[: len(places)] = _activate(joined.unfold(0, kept + 1, 1)[places - kept], weight, bias)
    return output.T


def decode(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    conv_state_indices: Tensor,
) -> Tensor:
    """Convolve one more token of each request: `x` is [requests, channels]."""
    windows = torch.cat([states[conv_state_indices].to(x.dtype), x[..., None]], -1)
    states[conv_state_indices] = windows[..., 1:].to(states.dtype)
    return _activate(windows, weight, bias)


def _activate(windows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """From [tokens, channels, width] to [tokens, channels]."""
    return silu((windows.float() * weight).sum(-1) + (0 if bias is None else bias)).to(windows.dtype)
