"""Attention over a paged KV cache, for many requests at once.

A forward pass has a few new tokens (queries) for each request, and each request's keys lie scattered over
the cache's slots. Requests of about the same size are padded into one tile, and a tile is one call of
torch's attention. A long prefill is cut into blocks of queries first. So memory is bounded by a tile, and
one long request does not pad all the short ones.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK_QUERIES = 256
# A tile's limits, which only a single block may exceed. Its keys should stay in the processor's cache.
_TILE_KEYS = 4096
_TILE_PAIRS = 1 << 18  # of a query and a key
_FREE_PADDING = 512  # pairs that cost less than another call would


class _Queries(NamedTuple):
    """Consecutive queries of one request. They are the last of the keys that the block sees."""

    queries: int
    keys: int
    request: int
    end_row: int  # among the pass's queries
    end_position: int  # in the request


class RequestTile(NamedTuple):
    """Blocks padded to one size. The padding repeats a block's last query and key."""

    rows: Tensor  # [blocks, queries], among the pass's queries
    slots: Tensor  # [blocks, keys], in the cache
    query_positions: Tensor  # [blocks, queries]
    key_positions: Tensor  # [blocks, keys]; those of padding lie after every query


def plan_tiles(
    slots: Tensor, requests: Sequence[int], lengths: Sequence[int], new: Sequence[int], window: int | None
) -> list[RequestTile]:
    """Lay out one pass, for all its layers.

    `slots[request, position]` is a token's place in the cache. Each request has `lengths` tokens, of which
    the last `new` are queries. A query sees itself and the `window` tokens before it, or with None all.
    """
    blocks, row = [], 0
    for request, length, count in zip(requests, lengths, new, strict=True):
        for first in range(length - count, length, _BLOCK_QUERIES):
            end = min(first + _BLOCK_QUERIES, length)
            row += end - first
            keys = end if window is None else end - max(first - window, 0)
            blocks.append(_Queries(end - first, keys, request, row, end))
    return [_pad(slots, alike) for alike in _group_by_size(blocks)]


def _group_by_size(blocks: list[_Queries]) -> Iterator[list[_Queries]]:
    group: list[_Queries] = []
    queries = keys = real_pairs = 0
    for block in sorted(blocks, key=lambda block: (block.queries.bit_length(), block.keys)):
        queries, keys = max(queries, block.queries), max(keys, block.keys)
        real_pairs += block.queries * block.keys
        padded_keys = (len(group) + 1) * keys
        pairs_allowed = min(1.25 * real_pairs + _FREE_PADDING, _TILE_PAIRS)
        if group and (padded_keys > _TILE_KEYS or padded_keys * queries > pairs_allowed):
            yield group
            group, queries, keys, real_pairs = [], block.queries, block.keys, block.queries * block.keys
        group.append(block)
    if group:
        yield group


def _pad(slots: Tensor, blocks: list[_Queries]) -> RequestTile:
    queries, keys, request, end_row, end = torch.tensor(blocks).T[..., None]  # each [blocks, 1]
    from_end = (torch.arange(int(queries.max())) - queries).clamp(max=-1)
    key_positions = end - keys + torch.arange(int(keys.max()))
    # Padding must not read other slots: a NaN left in one would pass through the mask.
    cached = slots[request, key_positions.minimum(end - 1)].long()
    return RequestTile(end_row + from_end, cached, end + from_end, key_positions)


def attend(
    tiles: list[RequestTile],
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
    chosen: Tensor | None = None,
) -> Tensor:
    """Causal attention of q [tokens, heads, dim] over a cache [slots, KV heads, dim].

    `window` is the one that the tiles were planned with. `sinks` [heads] are logits that join each softmax
    and have no value. `chosen` [tokens, k] are the only positions that each query may see, padded with -1.
    The result is [tokens, heads, value dim], with zeros for tokens that are in no tile.
    """
    heads, kv_heads, value_dim = q.shape[1], keys.shape[1], values.shape[2]
    out = torch.zeros(len(q), heads, value_dim, dtype=torch.float32)
    for tile in tiles:
        k = _gather(keys, tile.slots)  # [blocks, KV heads, keys, dim]
        # In latent attention a value is the start of its key. Attending to the whole key saves a gather,
        # and torch's fused kernel needs both of one size.
        v = k if values.data_ptr() == keys.data_ptr() else _gather(values, tile.slots)
        bias = torch.where(_visible(tile, window, chosen), 0.0, -torch.inf).float()[:, None]
        if sinks is not None:  # one more key, with a zero value and a fixed score
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
            bias = F.pad(bias, (0, 1)).repeat(1, heads, 1, 1)
            bias[..., -1] = sinks[:, None]
        queries = _gather(q, tile.rows)  # [blocks, heads, queries, dim]
        if queries.shape[2] == 1:  # the heads that share keys become the rows of one matrix product
            queries = queries.reshape(len(k), kv_heads, heads // kv_heads, -1)
            bias = bias if sinks is None else bias.view(*queries.shape[:3], -1)
        result = F.scaled_dot_product_attention(queries, k, v, bias, scale=scale, enable_gqa=True)
        out[tile.rows] = result[..., :value_dim].reshape(len(k), heads, -1, value_dim).transpose(1, 2)
    return out.to(q.dtype)


def _gather(x: Tensor, index: Tensor) -> Tensor:
    """From x [tokens, heads, dim] and index [blocks, n], [blocks, heads, n, dim] in float32."""
    return x.index_select(0, index.flatten()).float().unflatten(0, index.shape).transpose(1, 2)


def _visible(tile: RequestTile, window: int | None, chosen: Tensor | None) -> Tensor:
    """[blocks, queries, keys]: whether the query sees the key."""
    queries, keys = tile.query_positions[:, :, None], tile.key_positions[:, None]
    visible = keys <= queries
    if window is not None:
        visible &= keys >= queries - window
    if chosen is not None:
        # Columns 0 and -1 collect the choices that lie outside the block's keys.
        columns = (chosen[tile.rows] - keys[..., :1] + 1).clamp(0, keys.shape[2] + 1)
        visible &= F.pad(torch.zeros_like(visible), (1, 1)).scatter_(2, columns, True)[..., 1:-1]
    return visible
