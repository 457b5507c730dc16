"""The kernels of Nemotron-H: Mamba-2's scan, and experts without a gate."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from megarl.cpu.sglang import convolution, experts

_OPERATORS = torch.library.Library("aten", "IMPL")  # what is registered lasts as long as this does


def stand_in() -> None:
    from sglang.srt.layers.attention.mamba import mamba

    # SGLang imports the delta net's back end for any hybrid model, and that looks these up.
    vars(torch.ops.sgl_kernel).update(
        fused_sigmoid_gating_delta_rule_update_cpu=None, fused_gdn_gating_cpu=None
    )
    vars(mamba).update(
        causal_conv1d_fn=convolution.prefill,
        causal_conv1d_fn_triton=convolution.prefill,
        causal_conv1d_update=convolution.decode,
        causal_conv1d_update_triton=convolution.decode,
        mamba_chunk_scan_combined=_scan,
        selective_state_update=_update,
    )
    # This model leaves the routed scale to the experts' kernel, where DeepSeek's applies it itself on a CPU.
    experts.ACTIVATIONS["relu2"] = lambda x, config: x.relu().square() * config.routed_scaling_factor
    # The router asks for a product in float32, which torch has only on GPUs.
    _OPERATORS.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")


def _step(state: Tensor, x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, skip: Tensor) -> Tensor:
    """Advance `state` [requests, heads, width, size] in place by one token, and return its output."""
    b, c = (y.float().repeat_interleave(x.shape[1] // y.shape[1], 1)[:, :, None] for y in (b, c))
    state.mul_((dt[..., None] * rate).exp()).addcmul_((dt * x)[..., None], b)
    return ((state * c).sum(-1) + skip * x).to(x.dtype)


def _scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor,
    initial_states: Tensor | None,
    out: Tensor,
    **unused: Any,
) -> tuple[None, Tensor, None]:
    """Advance all requests a token at a time. Operands are [1, tokens, heads, ...], requests end to end."""
    lengths, order = cu_seqlens.diff().sort(descending=True)  # so the requests that go on are the first few
    states = torch.zeros(len(order), *x.shape[2:], B.shape[-1])
    if initial_states is not None:
        states.copy_(initial_states[order])
    starts, steps = cu_seqlens[order].long(), softplus(dt[0].float() + dt_bias)[..., None]
    for step, running in enumerate((lengths > torch.arange(int(lengths[0]))[:, None]).sum(1).tolist()):
        rows = starts[:running] + step
        out[0, rows] = _step(
            states[:running], x[0, rows], steps[rows], A[:, None, None], B[0, rows], C[0, rows], D[:, None]
        )
    return None, states[order.argsort()], None


def _update(
    pool: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    *,
    dt_bias: Tensor,
    state_batch_indices: Tensor,
    out: Tensor,
    **unused: Any,
) -> None:
    states = pool[state_batch_indices].float()
    out.copy_(_step(states, x, softplus(dt.float() + dt_bias), A, B, C, D))
    pool[state_batch_indices] = states.to(pool.dtype)
