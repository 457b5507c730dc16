"""Attention over a prefix tree with a variable-length kernel, which knows only of sequences.

A rank's queries are cut into pieces, in each of which a row is the parent of the next. A piece's keys are its
ancestors' and its own, gathered, and its causal mask is aligned to the lower right:

    row      p q a b c d          piece       p q a b    c        d
    parent   - p q a q q          its keys    p q a b    p q c    p q d

So a prefix's keys are copied for each response to it. Two things keep memory linear all the same: the pieces
are spread over several calls, and the copies are not kept, but gathered again in the backward pass.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.learner.token_layout import Indices, TokenLayout
from megarl.learner.token_tree import int32
from megarl.models.blocks.attention import KEY_COPIES_PER_ROW


@dataclass(frozen=True)
class VarlenCall:
    """The pieces of one call of the kernel. Its queries follow those of the call before."""

    queries: int
    key_rows: Tensor | None  # each piece's keys, end to end; None if those are just all rows, in order
    query_bounds: Tensor  # [pieces + 1], the kernel's `cu_seqlens`
    key_bounds: Tensor
    most_queries: int  # in one piece
    most_keys: int


# From a call's queries, keys and values, [rows, heads, width] each, to its outputs.
type Kernel = Callable[[Tensor, Tensor, Tensor, VarlenCall], Tensor]


def plan_calls(layout: TokenLayout, cp_rank: int, device: torch.device) -> list[VarlenCall]:
    """The calls that compute one context-parallel rank's queries."""
    held = layout.held_by(cp_rank)
    continues = (np.diff(held) == 1) & (np.diff(layout.position[held]) == 1)
    stops = np.append(np.flatnonzero(~continues) + 1, len(held))  # [pieces]
    last = held[stops - 1]
    queries, keys = np.diff(stops, prepend=0), layout.position[last] + 1
    calls = []
    for pieces in _runs_within(keys, KEY_COPIES_PER_ROW * layout.size):
        query_bounds, key_bounds = (np.append(0, each[pieces].cumsum()) for each in (queries, keys))
        # A piece's keys are the stretch of `paths` that ends with its last row.
        shift = layout.first_copy[last[pieces]] + 1 - key_bounds[1:]
        key_rows = layout.paths[np.arange(key_bounds[-1]) + shift.repeat(keys[pieces])]
        calls.append(
            VarlenCall(
                queries=int(query_bounds[-1]),
                key_rows=None
                if np.array_equal(key_rows, np.arange(layout.size))
                else int32(key_rows, device),
                query_bounds=int32(query_bounds, device),
                key_bounds=int32(key_bounds, device),
                most_queries=int(queries[pieces].max()),
                most_keys=int(keys[pieces].max()),
            )
        )
    return calls


def _runs_within(sizes: Indices, limit: int) -> Iterator[slice]:
    """Cut `sizes`, none of which is above `limit`, into the longest runs whose sums are not."""
    totals, start = np.append(0, sizes.cumsum()), 0
    while start < len(sizes):
        stop = int(totals.searchsorted(totals[start] + limit, side="right")) - 1
        yield slice(start, stop)
        start = stop


def attend_in_calls(
    kernel: Kernel, calls: list[VarlenCall], query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """From this rank's queries [P / cp, heads, width] and all keys and values [P, ...] to its outputs."""
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    if len(calls) == 1:
        return _attend(kernel, calls[0], query, key, value)
    queries = query.split([call.queries for call in calls])
    return torch.cat([_attend(kernel, *each, key, value) for each in zip(calls, queries, strict=True)])


def _attend(kernel: Kernel, call: VarlenCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if (rows := call.key_rows) is None:
        return kernel(query, key, value, call)
    keys, values = _CopyRows.apply(key, rows), _CopyRows.apply(value, rows)
    # By id, since autograd keeps these hooks, and with them whatever they refer to.
    originals = {id(keys): key.detach(), id(values): value.detach()}

    def keep(tensor: Tensor) -> tuple[Tensor, bool]:
        return originals.get(id(tensor), tensor.detach()), id(tensor) in originals

    def restore(kept: tuple[Tensor, bool]) -> Tensor:
        tensor, is_original = kept
        return tensor.index_select(0, rows) if is_original else tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, restore):
        return kernel(query, keys, values, call)


class _CopyRows(torch.autograd.Function):
    """`index_select`, but the gradients of a row's copies are summed in float32, as there may be hundreds."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows, tensor.shape
        return tensor.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        total = upstream.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.rows, upstream.float())
        return total.to(upstream.dtype), None
