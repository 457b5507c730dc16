"""Seeded sampling."""

import numpy as np
import torch


def stand_in() -> None:
    hash_op = "sgl_kernel::murmur_hash32_cpu"  # all that `sampling_seed` needs
    torch.library.define(hash_op, "(Tensor seeds, Tensor positions, Tensor columns) -> Tensor")
    torch.library.impl(hash_op, "cpu", lambda *args: torch.from_numpy(_murmur3(*(x.numpy() for x in args))))


def _murmur3(seeds: np.ndarray, positions: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """MurmurHash3 (x86, 32 bit, seed 0) of the words (seed low, seed high, position, column)."""

    def rotate(x: np.ndarray, bits: int) -> np.ndarray:
        return (x << bits) | (x >> (32 - bits))

    seeds = seeds.astype(np.uint64)[:, None]
    state = np.zeros((1, 1), np.uint32)
    for word in (seeds, seeds >> 32, positions[:, None], columns[None, :]):
        mixed = rotate(word.astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = rotate(state ^ mixed, 13) * 5 + 0xE6546B64
    state ^= 16  # the message's length in bytes
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    return state ^ (state >> 16)  # [rows, columns]
