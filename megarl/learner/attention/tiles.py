"""Attention in plain torch, for a tile of consecutive rows at a time.

Rows are in depth-first order, so whatever a row attends to is in its own tile, or else an ancestor of that
tile's first row. For three responses to `p q`, and a tile of the rows `b c d`:

    row      p q a b c d          keys     p q a   b c d
    parent   - p q a q q          b        x x x   x
                                  c        x x       x
                                  d        x x         x

So one product serves many short responses, and reads their prompt's keys once. As in FlashAttention the
scores are not kept, and the backward pass computes them again. All sums are in float32.

Shapes use G for key-value heads, n for a tile's queries times the heads that share a key, and K for its keys.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.learner.token_layout import TokenLayout
from megarl.learner.token_tree import TokenTree
from megarl.models.blocks.attention import TILE_ROWS


@dataclass(frozen=True)
class Tile:
    """Where a tile's queries and keys are."""

    queries: slice  # of this CP rank's rows
    rows: range  # from its first query to its last, with the rows of other ranks in between
    ancestors: slice  # of `paths`: those of its first query
    lowest: int  # the least position of its queries


def cut_into_tiles(layout: TokenLayout, cp_rank: int) -> list[Tile]:
    """The tiles of one context-parallel rank's queries."""
    held = layout.held_by(cp_rank)
    bounds = [0, *(np.flatnonzero(np.diff(held // TILE_ROWS)) + 1).tolist(), len(held)]
    tiles = []
    for start, stop in pairwise(bounds):
        first, positions = held[start], layout.position[held[start:stop]]
        ancestors = slice(int(layout.first_copy[first] - positions[0]), int(layout.first_copy[first]))
        tiles.append(
            Tile(slice(start, stop), range(first, held[stop - 1] + 1), ancestors, int(positions.min()))
        )
    return tiles


@dataclass(frozen=True)
class TiledAttention:
    """One layer's attention over one micro-batch."""

    tree: TokenTree
    tiles: list[Tile]
    scale: float
    window: int | None = None  # the positions that a query sees, counting its own; None: all

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        """From this rank's queries [P / cp, heads, width] and all keys and values [P, G, width] to outputs.

        `sinks` [heads] are the scores of one more key, which every query sees and whose value is zero.
        """
        return _Attend.apply(self, query, key, value, sinks)

    def key_rows(self, tile: Tile) -> Tensor:
        """The rows that some query of the tile may see: [K]."""
        hidden = 0 if self.window is None else max(tile.lowest - self.window + 1, 0)
        ancestors = self.tree.paths[tile.ancestors][hidden:]
        return torch.cat([ancestors, torch.arange(tile.rows.start, tile.rows.stop, device=ancestors.device)])

    def weights(self, tile: Tile, rows: Tensor, query: Tensor, key: Tensor, sinks: Tensor | None) -> Tensor:
        """The softmax [G, n, K] of a tile's scores. With sinks it has one more column."""
        mask = torch.where(self.tree.sees(self.tree.held[tile.queries], rows, self.window), 0.0, -torch.inf)
        scores = ((query * self.scale) @ key.mT).view(-1, *mask.shape).add_(mask)  # [heads, queries, K]
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(mask), 1)], 2)
        return scores.softmax(2).view(*query.shape[:2], -1)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, attention: TiledAttention, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for tile in attention.tiles:
            rows = attention.key_rows(tile)
            q, k, v = _by_group(query[tile.queries], key.shape[1]), _select(key, rows), _select(value, rows)
            weights = attention.weights(tile, rows, q, k, sinks)
            output[tile.queries] = _by_row(weights[..., : len(rows)] @ v, query.shape[1])
        ctx.attention = attention
        ctx.save_for_backward(query, key, value, sinks, output)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, Tensor, Tensor, Tensor | None]:
        attention, (query, key, value, sinks, output) = ctx.attention, ctx.saved_tensors
        heads, groups = query.shape[1], key.shape[1]
        query_grad, sink_grad = torch.empty_like(query), query.new_zeros(heads, dtype=torch.float32)
        key_grad, value_grad = (x.new_zeros(x.shape, dtype=torch.float32) for x in (key, value))
        for tile in attention.tiles:
            rows = attention.key_rows(tile)
            q, out, out_grad = (_by_group(x[tile.queries], groups) for x in (query, output, upstream))
            k, v = _select(key, rows), _select(value, rows)
            weights = attention.weights(tile, rows, q, k, sinks)
            # A score's gradient is its weight times how far that weight's gradient is above their mean.
            mean = (out * out_grad).sum(2, keepdim=True)  # [G, n, 1]
            if sinks is not None:
                sink_grad -= (weights[..., -1:] * mean).view(heads, -1).sum(1)
                weights = weights[..., :-1]
            score_grad = (out_grad @ v.mT).sub_(mean).mul_(weights)  # [G, n, K]
            query_grad[tile.queries] = _by_row((score_grad @ k).mul_(attention.scale), heads)
            key_grad.index_add_(0, rows, (score_grad.mT @ q).transpose(0, 1), alpha=attention.scale)
            value_grad.index_add_(0, rows, (weights.mT @ out_grad).transpose(0, 1))
        sink_grad_or_none = None if sinks is None else sink_grad.to(sinks.dtype)
        return None, query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype), sink_grad_or_none


def _select(keys: Tensor, rows: Tensor) -> Tensor:
    """From [P, G, width] to these rows' [G, K, width], in float32."""
    return keys.index_select(0, rows).float().transpose(0, 1)


def _by_group(queries: Tensor, groups: int) -> Tensor:
    """From [queries, heads, width] to [G, n, width], in float32."""
    return queries.transpose(0, 1).reshape(groups, -1, queries.shape[2]).float()


def _by_row(grouped: Tensor, heads: int) -> Tensor:
    """From [G, n, width] to [queries, heads, width]."""
    return grouped.view(heads, -1, grouped.shape[2]).transpose(0, 1)
