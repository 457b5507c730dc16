"""The back end in Triton: one read of the logits for their statistics, one more for their gradient.

Every offset that can pass 2**31 elements is computed in int64. Integer arguments are annotated as
`tl.tensor`, because Triton reads `int` as int32 instead of choosing a type by the value. Loops are
`while` loops, because Triton 3.6's interpreter fails on a run-time `range` under current NumPy.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# With 8 warps a thread holds 16 elements: four 16-byte loads in flight, and few enough registers for
# several programs per multiprocessor.
BLOCK = 4096
NUM_WARPS = 8
# Enough to fill any GPU. A fixed count also fixes the order of the sum.
_SUM_PROGRAMS = 1024


@triton.jit
def row_stats_kernel(
    logits: tl.tensor,
    columns: tl.tensor,
    stats: tl.tensor,
    row_stride: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program per row keeps a running peak, and moves its two sums to each new peak."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    peak = tl.load(logits)
    mass = tl.zeros((BLOCK,), tl.float32)
    moment = tl.zeros((BLOCK,), tl.float32)
    start = 0
    while start < width:
        offsets = start + tl.arange(0, BLOCK)
        inside = offsets < width
        block = tl.load(logits + offsets, inside, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(block, 0))
        drop = peak - new_peak
        decay = tl.exp(drop)
        shifted = block - new_peak
        exps = tl.exp(shifted)
        moment = decay * (moment + drop * mass) + exps * tl.where(inside, shifted, 0.0)
        mass = decay * mass + exps
        peak = new_peak
        start += BLOCK
    column = tl.load(columns + row)
    rows = tl.num_programs(0)
    tl.store(stats + row, peak)
    tl.store(stats + rows + row, tl.sum(mass, 0))
    tl.store(stats + 2 * rows + row, tl.sum(moment, 0))
    tl.store(stats + 3 * rows + row, tl.load(logits + column, column >= 0, 0.0))


@triton.jit
def row_grad_kernel(
    logits: tl.tensor,
    columns: tl.tensor,
    terms: tl.tensor,
    out: tl.tensor,
    row_stride: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program per block of a row. Each element is read and then written, so `out` may be `logits`."""
    row = tl.program_id(0).to(tl.int64)
    rows = tl.num_programs(0)
    peak = tl.load(terms + row)
    constant = tl.load(terms + rows + row)
    slope = tl.load(terms + 2 * rows + row)
    at_target = tl.load(terms + 3 * rows + row)
    column = tl.load(columns + row).to(tl.int32)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < width
    shifted = tl.load(logits + row * row_stride + offsets, inside, peak) - peak
    grad = tl.exp(shifted) * (constant + slope * shifted) + tl.where(offsets == column, at_target, 0.0)
    tl.store(out + row * row_stride + offsets, grad.to(out.dtype.element_ty), inside)


@triton.jit
def sum_of_squares_kernel(
    buffer: tl.tensor, partials: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Squares are taken in float64, where no finite float32 overflows or underflows."""
    total = tl.zeros((BLOCK,), tl.float64)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < size:
        offsets = start + tl.arange(0, BLOCK).to(tl.int64)
        block = tl.load(buffer + offsets, offsets < size, 0.0).to(tl.float32).to(tl.float64)
        total += block * block
        start += tl.num_programs(0).to(tl.int64) * BLOCK
    tl.store(partials + tl.program_id(0), tl.sum(total, 0))


@triton.jit
def scale_kernel(buffer: tl.tensor, factor: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    block = tl.load(buffer + offsets, inside, 0.0).to(tl.float32) * tl.load(factor)
    tl.store(buffer + offsets, block.to(buffer.dtype.element_ty), inside)


# Triton decides this when it decorates a kernel, whatever the environment says later.
INTERPRETED = not isinstance(scale_kernel, triton.JITFunction)


def _launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Tensor | int) -> None:
    # Triton launches on the current device, not on that of its arguments.
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, BLOCK=BLOCK, num_warps=NUM_WARPS)


def row_stats(logits: Tensor, columns: Tensor) -> Tensor:
    rows, width = logits.shape
    stats = logits.new_empty(4, rows)
    _launch(row_stats_kernel, (rows,), logits, columns, stats, logits.stride(0), width)
    return stats


def row_grad(logits: Tensor, columns: Tensor, terms: Tensor, out: Tensor) -> None:
    rows, width = logits.shape
    grid = (rows, triton.cdiv(width, BLOCK))
    _launch(row_grad_kernel, grid, logits, columns, terms, out, logits.stride(0), width)


def sum_of_squares(buffers: Sequence[Tensor]) -> Tensor:
    counts = [min(_SUM_PROGRAMS, triton.cdiv(len(buffer), BLOCK)) for buffer in buffers]
    partials = buffers[0].new_empty(sum(counts), dtype=torch.float64)
    for buffer, part in zip(buffers, partials.split(counts), strict=True):
        _launch(sum_of_squares_kernel, (len(part),), buffer, part, len(buffer))
    return partials.sum()


def scale_(buffer: Tensor, factor: Tensor) -> None:
    _launch(scale_kernel, (triton.cdiv(len(buffer), BLOCK),), buffer, factor, len(buffer))
