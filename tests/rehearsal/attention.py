"""Stand-ins for Transformer Engine's RoPE and cuDNN attention, on packed sequences (its "thd" format).

Tensors are [t, h, d]: tokens, heads and head size. Bounds are cumulative lengths, [sequences + 1].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


def _rotate(
    x: Tensor,
    angles: Tensor,
    start_positions: Tensor | None,
    tensor_format: Any,
    interleaved: bool,
    bounds: Tensor,
    cp_size: int,
    cp_rank: int,
) -> Tensor:
    """`angles` is [positions, 1, 1, rotated dims], and `bounds` are of the whole sequences, on all ranks."""
    assert tensor_format.name == "NVTE_THD" and start_positions is None and not interleaved
    assert bounds.dtype == torch.int32 and angles.dtype == torch.float32
    positions = [torch.arange(length) for length in bounds.diff().tolist()]
    if cp_size > 1:  # a rank holds two of each sequence's 2 x cp_size chunks
        positions = [each.view(2 * cp_size, -1)[[cp_rank, -1 - cp_rank]].flatten() for each in positions]
    angles = angles[torch.cat(positions), 0]  # [t, 1, rotated dims]
    rotated, plain = x[..., : angles.shape[-1]].float(), x[..., angles.shape[-1] :]
    first, second = rotated.chunk(2, -1)
    rotated = rotated * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
    return torch.cat([rotated.to(x.dtype), plain], -1)


def fused_rope_forward(x: Tensor, angles: Tensor, *options: Any) -> Tensor:
    return _rotate(x, angles, *options)


def fused_rope_backward(grad: Tensor, angles: Tensor, *options: Any) -> Tensor:
    return _rotate(grad, -angles, *options)


class _Forward(NamedTuple):
    """The arguments of `fused_attn_fwd`."""

    max_q: int
    max_kv: int
    training: bool
    scale: float
    dropout: float
    zero_fill: bool
    layout: Any
    out_format: Any
    scale_format: Any
    bias_type: Any
    mask_type: Any
    softmax_type: Any
    window: tuple[int, int]
    bottom_right: bool
    q_bounds: Tensor
    kv_bounds: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    dtype: torch.dtype
    q_padded_bounds: Tensor
    kv_padded_bounds: Tensor
    k_pages: None
    v_pages: None
    softmax_quantizer: None
    out_quantizer: None
    bias: None
    softmax_offset: Tensor | None  # the sinks, [1, h, 1, 1]
    generator: None
    random_per_thread: int
    return_max_logit: bool
    cuda_graph: bool


class _Backward(NamedTuple):
    """The arguments of `fused_attn_bwd`."""

    max_q: int
    max_kv: int
    scale: float
    dropout: float
    zero_fill: bool
    layout: Any
    out_format: Any
    out_grad_format: Any
    grad_layout: Any
    scale_format: Any
    grad_scale_format: Any
    bias_type: Any
    mask_type: Any
    softmax_type: Any
    window: tuple[int, int]
    bottom_right: bool
    deterministic: bool
    q_bounds: Tensor
    kv_bounds: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    out_grad: Tensor
    dtype: torch.dtype
    saved: list[Tensor]  # what the forward pass returned after its output
    q_padded_bounds: Tensor
    kv_padded_bounds: Tensor
    softmax_quantizer: None
    softmax_grad_quantizer: None
    grad_quantizer: None
    cuda_graph: bool


class _Unpacker:
    """Moves between packed tokens [t, h, d] and a float32 batch [b, h, s, d] that is padded with zeros."""

    def __init__(self, bounds: Tensor, padded_bounds: Tensor, longest: int, tokens: int) -> None:
        assert bounds.dtype == padded_bounds.dtype == torch.int32
        lengths = bounds.diff()
        assert lengths.max() <= longest, "cuDNN would cut off a sequence that is longer than it was told"
        positions = torch.arange(int(lengths.max()))
        self.real = positions < lengths[:, None]  # [b, s]
        self._rows, self._tokens = (padded_bounds[:-1, None] + positions)[self.real], tokens

    def unpack(self, packed: Tensor) -> Tensor:
        batch = torch.zeros(*self.real.shape, *packed.shape[1:])
        batch[self.real] = packed[self._rows].float()
        return batch.transpose(1, 2)

    def pack(self, batch: Tensor, dtype: torch.dtype) -> Tensor:
        packed = torch.zeros(self._tokens, batch.shape[1], batch.shape[3], dtype=dtype)
        packed[self._rows] = batch.transpose(1, 2)[self.real].to(dtype)
        return packed


class _Scores:
    """The masked scores [b, h, sq, skv] of one call, and its queries, keys and values as batches."""

    def __init__(self, call: _Forward | _Backward) -> None:
        assert call.layout.name == "NVTE_THD_THD_THD" and call.bias_type.name == "NVTE_NO_BIAS"
        assert not call.dropout and call.softmax_type.name in (
            "NVTE_VANILLA_SOFTMAX",
            "NVTE_LEARNABLE_SOFTMAX",
        )
        self.queries = _Unpacker(call.q_bounds, call.q_padded_bounds, call.max_q, len(call.q))
        self.keys = _Unpacker(call.kv_bounds, call.kv_padded_bounds, call.max_kv, len(call.k))
        self.group = call.q.shape[1] // call.k.shape[1]  # query heads for each key-value head
        self.q = self.queries.unpack(call.q)
        self.k, self.v = (self.keys.unpack(x).repeat_interleave(self.group, 1) for x in (call.k, call.v))
        visible = self.keys.real[:, None, None, :].expand(-1, 1, self.q.shape[2], -1)
        distance = torch.arange(self.q.shape[2])[:, None] - torch.arange(self.k.shape[2])  # [sq, skv]
        if call.mask_type.name == "NVTE_PADDING_CAUSAL_BOTTOM_RIGHT_MASK":
            earlier_keys = call.kv_bounds.diff() - call.q_bounds.diff()
            assert call.bottom_right and earlier_keys.min() >= 0
            distance = distance + earlier_keys[:, None, None, None]
            visible = visible & (distance >= 0)
        elif {"NVTE_PADDING_MASK": False, "NVTE_PADDING_CAUSAL_MASK": True}[call.mask_type.name]:
            visible = visible & (distance >= 0)
        if call.window[0] != -1:  # a padding query keeps its keys, so that its softmax stays finite
            visible = visible & ((distance <= call.window[0]) | ~self.queries.real[:, None, :, None])
        self.scores = (self.q @ self.k.mT * call.scale).where(visible, -torch.inf)


def fused_attn_fwd(*args: Any) -> list[Tensor]:
    """The output, each query's log-sum-exp of scores [t, h, 1], and the state of dropout's generator."""
    call = _Forward(*args)
    batch = _Scores(call)
    log_sums = batch.scores.logsumexp(-1, keepdim=True)
    if call.softmax_offset is not None:
        log_sums = log_sums.logaddexp(call.softmax_offset)
    out = batch.queries.pack((batch.scores - log_sums).exp() @ batch.v, call.q.dtype)
    return [
        out,
        batch.queries.pack(log_sums, torch.float32),
        torch.zeros(2, dtype=torch.int64),
        *_sinks(call),
    ]


def _sinks(call: _Forward) -> list[Tensor]:
    return [] if call.softmax_offset is None else [call.softmax_offset]


def fused_attn_bwd(*args: Any) -> list[Tensor | None]:
    """The gradients of q, k and v.

    Like the kernel it uses the output and log-sum-exp that it is given. Under context parallelism those are
    over all keys, while this call sees only some of them.
    """
    call = _Backward(*args)
    batch = _Scores(call)
    out, out_grad, log_sums = map(batch.queries.unpack, (call.out, call.out_grad, call.saved[0]))
    weights = (batch.scores - log_sums).exp()
    score_grad = weights * (out_grad @ batch.v.mT - (out_grad * out).sum(-1, keepdim=True)) * call.scale
    k_grad, v_grad = (
        batch.keys.pack(grad.unflatten(1, (-1, batch.group)).sum(2), call.q.dtype)
        for grad in (score_grad.mT @ batch.q, weights.mT @ out_grad)
    )
    sink_grad = None
    for sinks in call.saved[2:]:
        each = (sinks - log_sums).exp() * (out_grad * out).sum(-1, keepdim=True)
        sink_grad = -each.sum((0, 2), keepdim=True)
    return [batch.queries.pack(score_grad @ batch.k, call.q.dtype), k_grad, v_grad, None, sink_grad]


def _rope_shapes(x: Tensor, *unused: Any) -> Tensor:
    return x.new_empty(x.shape)


def _forward_shapes(*args: Any) -> list[Tensor]:
    call = _Forward(*args)
    q, rows = call.q, call.q.shape[:2]
    log_sums = q.new_empty((*rows, 1), dtype=torch.float32)
    return [q.new_empty((*rows, call.v.shape[2])), log_sums, q.new_empty(2, dtype=torch.int64), *_sinks(call)]


def _backward_shapes(*args: Any) -> list[Tensor | None]:
    call = _Backward(*args)
    sink_grad = torch.empty_like(call.saved[2]) if call.saved[2:] else None
    return [*(x.new_empty(x.shape) for x in (call.q, call.k, call.v)), None, sink_grad]


KERNELS = (fused_rope_forward, fused_rope_backward, fused_attn_fwd, fused_attn_bwd)
SHAPES_ONLY: dict[str, Callable[..., Any]] = {
    "fused_rope_forward": _rope_shapes,
    "fused_rope_backward": _rope_shapes,
    "fused_attn_fwd": _forward_shapes,
    "fused_attn_bwd": _backward_shapes,
}
