"""How fast a step ran, and how much memory it took."""

import resource
from collections import Counter

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from numpy.typing import NDArray

from megarl.models import Architecture
from megarl.records import Batch, Metrics, Microbatch

# NVIDIA's published TFLOP/s for dense 16-bit products, by a part of the device's name.
_PEAK_TFLOPS = {"A100": 312.0, "H100 PCIe": 756.0, "H100": 989.0, "H200": 989.0, "B200": 2250.0}


class ThroughputMeter:
    """Computes a step's computed tokens and `perf/` metrics: tokens a second, TFLOP/s, MFU and memory."""

    def __init__(self, architecture: Architecture, peak_tflops: float | None, device: torch.device) -> None:
        self._architecture, self._device, self._peak = architecture, device, peak_tflops
        if peak_tflops is None and device.type == "cuda":
            name = torch.cuda.get_device_name(device)
            self._peak = next((peak for part, peak in _PEAK_TFLOPS.items() if part in name), None)
        self._block_counts = Counter(block for _, block in architecture.blocks)
        self._token_multiply_adds = sum(
            count * block.token_multiply_adds(architecture.hidden_size)
            for block, count in self._block_counts.items()
        )

    def metrics(self, batch: Batch, seconds: float, updating: float) -> Metrics:
        """The metrics of a step that took `seconds`, `updating` of them in its updates.

        All ranks must call it, and get the slowest rank's times and the fullest rank's memory.
        """
        microbatches = [
            each for update in batch.updates if update.loss_tokens for each in update.microbatches
        ]
        lengths = np.concatenate([np.zeros(0), *(each.lengths for each in microbatches)], dtype=np.float64)
        shared = np.concatenate([np.zeros(0), *map(_shared_lengths, microbatches)], dtype=np.float64)
        mixing = sum(
            count * (block.mixing_multiply_adds(lengths) - block.mixing_multiply_adds(shared))
            for block, count in self._block_counts.items()
        )
        own = [float((lengths - shared).sum()), mixing, seconds, updating, self._peak_bytes()]
        figures = torch.tensor(own, dtype=torch.float64, device=self._device)
        dist.all_reduce(figures[:2], group=parallel_state.get_data_parallel_group())
        dist.all_reduce(figures, dist.ReduceOp.MAX)
        computed, mixing, seconds, updating, memory = figures.tolist()
        tokens = sum(update.tokens for update in batch.updates)
        flops = self.flops(computed, sum(update.loss_tokens for update in batch.updates), mixing)
        tflops = flops / seconds / dist.get_world_size() / 1e12
        metrics = {
            "train/computed_tokens": computed,
            "perf/update_seconds": updating,
            "perf/train_tokens_per_second": tokens / seconds,
            "perf/tflops_per_rank": tflops,
            "perf/peak_memory_gib": memory / 2**30,
        }
        return metrics | ({"perf/mfu": tflops / self._peak} if self._peak else {})

    def flops(self, tokens: float, loss_tokens: int, mixing: float) -> float:
        """The FLOPs of the matrix products in one forward and one backward pass.

        Each multiply-add of the forward pass is 2 FLOPs, and the backward pass costs twice that: 6 in all.
        `mixing` counts the multiply-adds between tokens, such as those of attention's scores.
        """
        head = self._architecture.vocab_size * self._architecture.hidden_size
        return 6.0 * float(tokens * self._token_multiply_adds + loss_tokens * head + mixing)

    def _peak_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _shared_lengths(microbatch: Microbatch) -> NDArray[np.int32]:
    """For each sequence, how many of its first tokens are computed as part of an earlier one."""
    if microbatch.rows is None:
        return np.zeros(len(microbatch.lengths), np.int32)
    rows_so_far = np.maximum.accumulate(microbatch.rows[microbatch.lengths.cumsum() - 1] + 1)
    return microbatch.lengths - np.diff(rows_so_far, prepend=0)
