"""Tiled attention against its definition, one query at a time."""

import pytest
import torch

from megarl.cpu.sglang import tiles
from megarl.cpu.sglang.tiles import attend, plan_tiles

HEADS, DIM, SCALE = 6, 8, 0.3
# (length, new tokens) of each request
DECODE = [(1, 1), (7, 1), (700, 1), (8, 1), (33, 1), (31, 1), (2, 1)]
PREFILL = [(5, 5), (300, 290), (9, 1), (40, 3), (6, 6), (12, 0), (41, 2)]


def scattered(lengths):
    """Each request's slots. Slot 0, which fills the rest of the table, is no request's."""
    table = torch.zeros(len(lengths), max(lengths), dtype=torch.int32)
    for row, slots in zip(table, (torch.randperm(sum(lengths)) + 1).split(lengths), strict=True):
        row[: len(slots)] = slots
    return table


def by_definition(q, keys, values, slots, position, window, sinks, chosen):
    seen = torch.arange(0 if window is None else max(position - window, 0), position + 1)
    seen = slots[seen if chosen is None else seen[torch.isin(seen, chosen)]]
    k, v = (x[seen].repeat_interleave(HEADS // x.shape[1], dim=1) for x in (keys, values))
    scores = torch.einsum("hd,khd->hk", q, k) * SCALE
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None]], dim=1)
    return torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(seen)], v)


@pytest.mark.parametrize("batch", [DECODE, PREFILL], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    "features",
    ["grouped", "latent", "narrow-values", "window", "window sinks", "latent chosen", "window chosen"],
)
def test_each_query_attends_as_if_it_were_alone(batch, features):
    torch.manual_seed(0)
    lengths, new = zip(*batch, strict=True)
    table, requests = scattered(lengths).flip(0), range(len(batch))[::-1]
    keys, values = torch.randn(2, sum(lengths) + 1, 1 if "latent" in features else 2, DIM)
    keys[0] = values[0] = torch.nan
    if "latent" in features:
        values = keys[..., :5]
    elif "narrow-values" in features:
        values = values[..., :5]
    queries = [(r, p) for r, (n, count) in zip(requests, batch, strict=True) for p in range(n - count, n)]
    q = torch.randn(len(queries), HEADS, DIM)
    window = 6 if "window" in features else None
    sinks = torch.randn(HEADS) if "sinks" in features else None
    chosen = None
    if "chosen" in features:
        chosen = torch.tensor([[p, p // 2, max(p - 3, -1), -1] for _, p in queries], dtype=torch.int32)

    plan = plan_tiles(table, requests, lengths, new, window)
    out = attend(plan, q, keys, values, SCALE, window=window, sinks=sinks, chosen=chosen)

    assert len(plan) < len(batch)
    expected = [
        by_definition(q[i], keys, values, table[r], p, window, sinks, None if chosen is None else chosen[i])
        for i, (r, p) in enumerate(queries)
    ]
    torch.testing.assert_close(out, torch.stack(expected))


@pytest.mark.parametrize("new", [1, 8000])
def test_one_long_request_pads_no_short_ones_and_tiles_stay_small(new):
    lengths = [8000] + [50 + i for i in range(200)]
    plan = plan_tiles(scattered(lengths), range(201), lengths, [new] + [1] * 200, None)
    for tile in plan:
        assert len(tile.slots) == 1 or tile.slots.numel() <= tiles._TILE_KEYS
        assert tile.rows.shape[1] <= tiles._BLOCK_QUERIES
    needed = sum(lengths[1:]) + sum(range(8001 - new, 8001))
    assert sum(tile.slots.numel() * tile.rows.shape[1] for tile in plan) < 1.3 * needed
