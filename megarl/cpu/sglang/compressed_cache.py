"""The kernels that write and read DeepSeek-V4's caches, under SGLang's own back end, page tables and pools.

A pool holds packed FP8, so each has a twin in float32 here, which the same slots address.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_KEY, _INDEX_KEY, _ROTARY, _INDEX_PAGE, _QUERIES = 512, 128, 64, 64, 32
_twins: dict[int, Tensor] = {}


class PoolingPlan(NamedTuple):
    """A pass's new positions, and where SGLang's ring keeps each token of a pool that is not yet full."""

    requests: list[tuple[int, int, Tensor]]  # the first new position, the end, and each position's row
    ratio: int
    positions: Tensor


def turned(x: Tensor, angles: Tensor) -> Tensor:
    """RoPE on the last columns of [tokens, ..., width]. `angles` are complex."""
    pairs = torch.view_as_complex(x[..., -_ROTARY:].float().unflatten(-1, (-1, 2)).contiguous())
    rotated = torch.view_as_real(pairs * angles.view(len(x), *[1] * (x.ndim - 2), _ROTARY // 2))
    return torch.cat([x[..., :-_ROTARY], rotated.flatten(-2).to(x.dtype)], -1)


def store_keys(
    kv: Tensor, kv_weight: Tensor, eps: float, freqs_cis: Tensor, positions: Tensor, **place: Any
) -> None:
    normalised = F.rms_norm(kv.float(), kv.shape[-1:], kv_weight.float(), eps)
    _twin(place["kvcache"], kv.shape[-1])[place["out_loc"].long()] = turned(normalised, freqs_cis[positions])


def store_pooled(kv: Tensor, plan: PoolingPlan, *, out_loc: Tensor, kvcache: Tensor, **norm: Any) -> None:
    ends_a_pool = (plan.positions + 1) % plan.ratio == 0
    first = plan.positions[ends_a_pool] + 1 - plan.ratio
    operands = norm["norm_weight"], norm["norm_eps"], norm["freq_cis"], first
    store_keys(kv, *operands, out_loc=out_loc[ends_a_pool], kvcache=kvcache)


def plan_pooling(
    compress_ratio: int,
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    full_to_state: Tensor,
    seq_lens: Tensor,
    swa_page_size: int,
    ring_size: int,
    extend_lens: Tensor | None = None,
    **_: Any,
) -> PoolingPlan:
    requests, news = [], [1] * len(seq_lens) if extend_lens is None else extend_lens.tolist()
    for request, end, new in zip(req_pool_indices.tolist(), seq_lens.tolist(), news, strict=True):
        if compress_ratio == 4:  # a ring for each page of the window's pool; otherwise one for each request
            slots = full_to_state[req_to_token[request, :end]]
            ring = slots // swa_page_size * ring_size + slots % ring_size
        else:
            ring = request * ring_size + torch.arange(end) % ring_size
        requests.append((end - new, end, ring))
    return PoolingPlan(requests, compress_ratio, torch.cat([torch.arange(a, b) for a, b, _ in requests]))


def pool(
    kv_score_buffer: Tensor, kv_score_input: Tensor, ape: Tensor, plan: PoolingPlan, head_dim: int, **_: Any
) -> Tensor:
    """The keys of the pools that this pass completes: sums of values, weighted by a softmax of scores."""
    state, pooled, ratio = kv_score_buffer.flatten(0, 1), [], plan.ratio
    inputs = kv_score_input.split([end - start for start, end, _ in plan.requests])
    for (start, end, ring), new in zip(plan.requests, inputs, strict=True):
        known = torch.cat([state[ring[:start]], new])
        tokens = torch.arange(start // ratio + 1, end // ratio + 1)[:, None] * ratio + torch.arange(
            -len(ape), 0
        )
        values, scores = known[tokens.clamp(min=0)].chunk(2, -1)
        if ratio == 4:  # the pool before gives its first half, and this one its second
            values, scores = (
                torch.cat([x[:, :4, :head_dim], x[:, 4:, head_dim:]], 1) for x in (values, scores)
            )
        weights = (scores + ape).masked_fill(tokens[..., None] < 0, -torch.inf).softmax(1)
        pooled.append((weights * values).sum(1))
        for row, token in zip(ring[start:].tolist(), new, strict=True):  # in order, as the ring wraps
            state[row] = token
    return torch.cat(pooled)


def index_scores(
    q: Tensor, cache: Tensor, weights: Tensor, lengths: Tensor, pages: Tensor, *_: Any
) -> Tensor:
    keys, scores = _twin(cache, _INDEX_KEY), []
    for rows in torch.arange(len(q)).split(_QUERIES):
        slots = (pages[rows, :, None] * _INDEX_PAGE + torch.arange(_INDEX_PAGE)).flatten(1)
        scores.append(((q[rows, 0].float() @ keys[slots].mT).relu() * weights[rows, :, None]).sum(1))
    return torch.cat(scores)


def attend(q: Tensor, softmax_scale: float, attn_sink: Tensor, **given: Any) -> tuple[Tensor]:
    """Attention to the window's keys and, if the layer has any, the chosen pooled ones."""
    sources = [(given["k_cache"], given["indices"], given["topk_length"])]
    if given["extra_k_cache"] is not None:
        sources.append(
            (given["extra_k_cache"], given["extra_indices_in_kvcache"], given["extra_topk_length"])
        )
    outputs = []
    for rows in torch.arange(len(q)).split(_QUERIES):
        keys, absent = [], []
        for cache, indices, counts in sources:
            slots = indices[rows, 0, : counts[rows].max()]
            slots = slots.masked_fill(torch.arange(slots.shape[1]) >= counts[rows, None], -1)
            keys.append(_twin(cache, _KEY)[slots])
            absent.append(slots < 0)
        joined = torch.cat(keys, 1)
        scores = q[rows, 0].float() @ joined.mT * softmax_scale
        scores = scores.masked_fill(torch.cat(absent, 1)[:, None], -torch.inf)
        sinks = attn_sink[:, None].expand(len(rows), -1, 1)
        outputs.append(torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ joined)
    return (torch.cat(outputs)[:, None].to(q.dtype),)


def _twin(cache: Tensor, width: int) -> Tensor:
    if cache.data_ptr() not in _twins:  # a packed key has over `width` bytes, so there are slots to spare
        _twins[cache.data_ptr()] = torch.zeros(cache.numel() // width + 256, width)
    return _twins[cache.data_ptr()]
