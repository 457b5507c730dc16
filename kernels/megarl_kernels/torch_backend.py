"""The back end in plain torch. It works block by block, so that each block is read from memory once."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# On a CPU a block and its scratch copy fit a core's cache; on a GPU a block outlasts its launch.
_CPU_BLOCK_PER_THREAD = 1 << 17
_GPU_BLOCK = 1 << 25
# A float32 dot product of this length keeps about seven digits.
_DOT_BLOCK = 1 << 16
# Below this sum, the squares that underflowed in float32 could matter.
_SMALLEST_TRUSTED_SUM = 1e-20


def _block_elements(tensor: Tensor) -> int:
    return _CPU_BLOCK_PER_THREAD * torch.get_num_threads() if tensor.is_cpu else _GPU_BLOCK


def _row_blocks(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield a scratch block, and the matching rows of `logits` and of each of `others`."""
    rows = min(len(logits), max(1, _block_elements(logits) // logits.shape[1]))
    scratch = logits.new_empty(rows, logits.shape[1])
    for blocks in zip(*(tensor.split(rows) for tensor in (logits, *others)), strict=True):
        yield scratch[: len(blocks[0])], *blocks


def row_stats(logits: Tensor, columns: Tensor) -> Tensor:
    stats = logits.new_empty(4, len(logits), 1)
    exps = None
    for shifted, block, peak, mass, moment in _row_blocks(logits, *stats[:3]):
        exps = torch.empty_like(shifted) if exps is None else exps[: len(block)]
        torch.amax(block, 1, keepdim=True, out=peak)
        torch.sub(block, peak, out=shifted)
        torch.exp(shifted, out=exps)
        torch.sum(exps, 1, keepdim=True, out=mass)
        torch.sum(shifted.mul_(exps), 1, keepdim=True, out=moment)
    index = columns[:, None]
    stats[3] = logits.gather(1, index.clamp(min=0)).masked_fill_(index < 0, 0.0)
    return stats[:, :, 0]


def row_grad(logits: Tensor, columns: Tensor, terms: Tensor, out: Tensor) -> None:
    for exps, block, peak, constant, slope in _row_blocks(logits, *terms[:3, :, None]):
        torch.exp(block.sub_(peak), out=exps)
        block.mul_(slope).add_(constant).mul_(exps)
    index = columns[:, None]
    logits.scatter_add_(1, index.clamp(min=0), terms[3, :, None].masked_fill(index < 0, 0.0))
    if out.dtype != logits.dtype:
        out.copy_(logits)


def sum_of_squares(buffers: Sequence[Tensor]) -> Tensor:
    if buffers[0].is_cpu:
        # float32 is several times as fast, and on a CPU it costs nothing to look at the result.
        total = _blocked_dot(buffers, torch.float32, _DOT_BLOCK)
        if _SMALLEST_TRUSTED_SUM < total.item() < math.inf:
            return total
    return _blocked_dot(buffers, torch.float64, _block_elements(buffers[0]))


def _blocked_dot(buffers: Sequence[Tensor], dtype: torch.dtype, size: int) -> Tensor:
    blocks = (block.to(dtype) for buffer in buffers for block in buffer.split(size))
    return torch.stack([block.dot(block) for block in blocks]).sum(dtype=torch.float64)


def scale_(buffer: Tensor, factor: Tensor) -> None:
    if buffer.dtype == torch.float32:
        buffer.mul_(factor)
        return
    # mul_ may round the factor to the buffer's type first, and 2**-25 is 0 in fp16.
    for block in buffer.split(_block_elements(buffer)):
        block.copy_(block.float().mul_(factor))
