"""Plain torch in place of the kernels that Megatron's Mamba mixer takes from mamba-ssm and causal-conv1d."""

from typing import Any

import torch
from megatron.core.ssm import mamba_mixer
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu, softplus

from megarl.cpu.delta_rule import causal_conv1d

_CHUNK = 64


def stand_in() -> None:
    vars(mamba_mixer).update(
        HAVE_MAMBA_SSM=True, ExtendedRMSNorm=GroupedNorm, mamba_split_conv1d_scan_combined=convolve_and_scan
    )


class GroupedNorm(torch.nn.Module):
    """An RMS norm over each group of columns."""

    tp_group: Any

    def __init__(self, size: int, eps: float, group_size: int, dtype: torch.dtype, **unused: Any) -> None:
        super().__init__()
        self.weight, self.eps, self._group = (
            torch.nn.Parameter(torch.empty(size, dtype=dtype)),
            eps,
            group_size,
        )

    def forward(self, x: Tensor) -> Tensor:
        groups = x.float().unflatten(-1, (-1, self._group))
        return (rms_norm(groups, (self._group,), eps=self.eps).flatten(-2) * self.weight).to(x.dtype)

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: dict[str, Any]) -> Any:
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        return make_sharded_tensors_for_checkpoint(
            {"weight": self.weight}, prefix, {"weight": 0}, sharded_offsets, **groups
        )


def convolve_and_scan(
    projected: Tensor,
    weight: Tensor,
    bias: Tensor,
    dt_bias: Tensor,
    rate: Tensor,
    *,
    D: Tensor,
    headdim: int,
    ngroups: int,
    seq_idx: Tensor,
    **unused: Any,
) -> Tensor:
    """From [1, tokens, z | x | B | C | dt] to the gated output. `seq_idx` has each token's sequence."""
    heads, sequence = len(rate), seq_idx[0].long()
    z, mixed, dt = projected.split([heads * headdim, len(weight), heads], -1)
    convolved = causal_conv1d(mixed, weight, bias, cu_seqlens=pad(sequence.bincount().cumsum(0), (1, 0)))[0]
    x, both = convolved[0].float().tensor_split([heads * headdim], -1)
    b, c = (y.unflatten(1, (ngroups, -1)).repeat_interleave(heads // ngroups, 1) for y in both.chunk(2, -1))
    x, dt = x.unflatten(1, (heads, headdim)), softplus(dt[0].float() + dt_bias)
    output = _scan(x * dt[..., None], b, c, dt * rate, sequence) + D[:, None] * x
    return (output.flatten(1) * silu(z.float())).to(z.dtype)


def _scan(x: Tensor, b: Tensor, c: Tensor, log_decay: Tensor, sequence: Tensor) -> Tensor:
    """Within a chunk it is attention whose scores decay. Between chunks it carries the state."""
    state, last, outputs = x.new_zeros(*x.shape[1:], b.shape[2]), sequence[0], []
    for xs, bs, cs, steps, own in zip(
        *(y.split(_CHUNK) for y in (x, b, c, log_decay, sequence)), strict=True
    ):
        total = steps.cumsum(0).T  # [heads, t]
        sees = (own[:, None] == own).tril()
        decay = (total[:, :, None] - total[:, None]).masked_fill(~sees, -torch.inf).exp()  # [heads, t, s]
        carried = total.exp() * (own == last)
        within = torch.einsum("hts,shp->thp", torch.einsum("thn,shn->hts", cs, bs) * decay, xs)
        outputs.append(within + torch.einsum("thn,hpn->thp", cs, state) * carried.T[..., None])
        state = state * carried[:, -1, None, None] + torch.einsum(
            "shp,shn->hpn", xs * decay[:, -1].T[..., None], bs
        )
        last = own[-1]
    return torch.cat(outputs)
