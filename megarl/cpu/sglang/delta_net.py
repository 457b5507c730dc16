"""The kernels of Qwen3-Next and Qwen3.5: the gated delta rule, and the gates on other blocks' outputs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from megarl.cpu.sglang import convolution

_L2_EPS = 1e-6


def stand_in() -> None:
    import sgl_kernel.mamba
    from sglang.kernels.ops.attention.fla import fused_norm_gate

    convolution.stand_in()
    sgl_kernel.mamba.chunk_gated_delta_rule_cpu = _delta_rule
    vars(torch.ops.sgl_kernel).update(
        fused_gdn_gating_cpu=_gates,
        fused_sigmoid_gating_delta_rule_update_cpu=_gates_and_delta_rule,
        fused_qkvzba_split_reshape_cat_contiguous_cpu=_split_projections,
        fused_qk_gemma_rmsnorm_with_gate_cpu=_head_norms,
        fused_qk_gemma_rmsnorm_cpu=None,  # looked up on import, and called only for attention with no gate
        fused_sigmoid_mul_cpu=_gate_output,
    )
    fused_norm_gate.rms_norm_gated = _gated_norm
    # The models bind the names above as they are imported, and these two are Triton's on every device.
    from sglang.srt.models import qwen2_moe, qwen3_next

    qwen3_next.fused_sigmoid_mul = _gate_output
    qwen2_moe.fused_gate_sigmoid_mul_add = _add_shared_expert


def _gates(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """The log of each head's decay, and the strength of its correction: [1, tokens, heads] each."""
    return (-A_log.float().exp() * softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


def _delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    initial_state_indices: Tensor,
    **unused: Any,
) -> tuple[Tensor, None, None]:
    """Advance all requests a token at a time. Operands are [1, tokens, heads, ...], requests end to end.

    `initial_state` is the pool of slots, each [heads, value_dim, key_dim], and is updated in place.
    """
    q, k = (_unit(x[0].float()).repeat_interleave(v.shape[2] // x.shape[2], 1) for x in (q, k))
    q, decay, output = q * q.shape[-1] ** -0.5, g[0].exp(), torch.zeros_like(v)
    lengths, order = cu_seqlens.diff().sort(descending=True)  # so the requests that go on are the first few
    starts, slots = cu_seqlens[order].long(), initial_state_indices[order].long()
    states = initial_state[slots].float()
    for step, running in enumerate((lengths > torch.arange(int(lengths[0]))[:, None]).sum(1).tolist()):
        rows = starts[:running] + step
        state, key = states[:running].mul_(decay[rows, :, None, None]), k[rows]
        error = (v[0, rows, ..., None] - state @ key[..., None]) * beta[0, rows, :, None, None]
        state.addcmul_(error, key[:, :, None])
        output[0, rows] = (state @ q[rows, ..., None])[..., 0].to(v.dtype)
    initial_state[slots] = states.to(initial_state.dtype)
    return output, None, None


def _gates_and_delta_rule(
    *, A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, initial_state_source: Tensor, **operands: Any
) -> Tensor:
    g, beta = _gates(A_log, a, b, dt_bias)
    return _delta_rule(g=g, beta=beta, initial_state=initial_state_source, **operands)[0]


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + _L2_EPS).rsqrt()


def _split_projections(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_dim: int, value_dim: int
) -> tuple[Tensor, ...]:
    """The convolution's input, the output's gate [tokens, heads, value_dim], b and a."""
    qkv, z = qkvz.tensor_split([2 * key_heads * key_dim + value_heads * value_dim], -1)
    return qkv.contiguous(), z.unflatten(-1, (value_heads, value_dim)), *ba.chunk(2, -1)


def _head_norms(
    q_and_gate: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, head_dim: int, heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention's normalised queries and keys, and its gate: [tokens, heads, head_dim] each."""

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x.float(), (head_dim,), 1 + weight.float(), eps).to(x.dtype)

    q, gate = q_and_gate.unflatten(-1, (heads, 2 * head_dim)).chunk(2, -1)
    return norm(q, q_weight), norm(k.unflatten(-1, (-1, head_dim)), k_weight), gate.contiguous()


def _gate_output(x: Tensor, gate: Tensor, **unused: Any) -> Tensor:
    return x.mul_(gate.reshape(x.shape).sigmoid())


def _gated_norm(x: Tensor, gate: Tensor, weight: Tensor, *unused: Any, eps: float, **more: Any) -> Tensor:
    return (rms_norm(x.float(), weight.shape, weight.float(), eps) * silu(gate.float())).to(x.dtype)


def _add_shared_expert(x: Tensor, gate_weight: Tensor, shared: Tensor, output: Tensor) -> None:
    output.addcmul_((x @ gate_weight).sigmoid()[:, None], shared)
