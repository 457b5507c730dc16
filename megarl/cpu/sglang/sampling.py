"""Seeded sampling, which draws the tokens that SGLang's GPU kernels would, up to rounding.

SGLang samples by the Gumbel-max trick: it hashes (seed, position, column) into a uniform u for each column,
and takes the largest log p - log(-log u). That is the largest p / -log u, which needs one logarithm in
float32 where SGLang's own code takes three, two of them in float64.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_BLOCK = 1 << 17  # elements hashed at a time, so that all the passes over them stay in the cache


def stand_in() -> None:
    from sglang.srt.layers import sampler

    unseeded = sampler.sampling_from_probs_torch

    def from_probs(probs: Tensor, sampling_seeds: Tensor | None, positions: Tensor) -> Tensor:
        return unseeded(probs) if sampling_seeds is None else draw(probs, sampling_seeds, positions).int()

    sampler.sampling_from_probs_torch = from_probs
    sampler.multinomial_with_seed = lambda logprobs, *keys: draw(logprobs.exp(), *keys)[:, None]
    truncated = sampler.top_k_top_p_min_p_sampling_from_probs_torch
    sampler.top_k_top_p_min_p_sampling_from_probs_torch = among_top_k(truncated)


def draw(probs: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """A column for each row of probs [rows, columns], which need not sum to 1."""
    wide = seeds.numpy().astype(np.uint64)
    states = np.zeros(len(probs), np.uint32)
    for word in (wide, wide >> 32, positions.numpy()):
        states = _absorb(states ^ _scramble(word.astype(np.uint32)))
    # The last word is the column. A rotation distributes over xor, so rows and columns are rotated apart.
    states, columns = _rotate(states, 13)[:, None], _rotated_columns(probs.shape[1])
    weights, step = probs.float().numpy(), max(_BLOCK // probs.shape[1], 1)
    drawn = np.empty(len(probs), np.int64)
    for rows in (slice(start, start + step) for start in range(0, len(probs), step)):
        hashes = _finish(states[rows] ^ columns)
        # u - 1, from the hash's complement: the winners have u near 1, where u itself has too few digits.
        race = torch.from_numpy(np.invert(hashes, out=hashes).astype(np.float32))
        race.clamp_(1, 2**32 - 256).mul_(-(2.0**-32)).log1p_()  # log u, finite and below 0
        drawn[rows] = np.divide(weights[rows], race.numpy(), out=race.numpy()).argmin(axis=1)
    return torch.from_numpy(drawn)


def among_top_k(sample: Callable[..., Any]) -> Callable[..., Any]:
    """Show SGLang's truncated sampler, which sorts all its input, only the tokens that top-k could keep."""

    @functools.wraps(sample)
    def wrapped(probs: Tensor, *args: Any, max_top_k: int | None = None, **kwargs: Any) -> Any:
        if max_top_k is None or max_top_k >= probs.shape[1]:
            return sample(probs, *args, **kwargs)
        # With all the ties of the k-th, and in the vocabulary's order, they sort as they would among all.
        candidates = (probs >= probs.topk(max_top_k).values[:, -1:].clamp(min=torch.finfo().tiny)).sum(dim=1)
        ids = probs.topk(max(int(candidates.max()), 1)).indices.sort().values.int()
        result = sample(probs.gather(1, ids), *args, **kwargs)
        if isinstance(result, Tensor):
            return ids.gather(1, result[:, None])[:, 0]
        drawn, kept, order, weight = result
        return ids.gather(1, drawn[:, None])[:, 0], kept, ids.gather(1, order), weight

    return wrapped


# The steps of MurmurHash3 (x86, 32 bit, seed 0).


def _rotate(x: np.ndarray, bits: int) -> np.ndarray:
    return (x << bits) | (x >> (32 - bits))


def _scramble(word: np.ndarray) -> np.ndarray:
    return _rotate(word * 0xCC9E2D51, 15) * 0x1B873593


def _absorb(state: np.ndarray) -> np.ndarray:
    return _rotate(state, 13) * 5 + 0xE6546B64


@functools.lru_cache(maxsize=8)
def _rotated_columns(count: int) -> np.ndarray:
    return _rotate(_scramble(np.arange(count, dtype=np.uint32)), 13)


def _finish(state: np.ndarray) -> np.ndarray:
    """The rest of the last `_absorb`, and the final mix, in place."""
    state *= 5
    state += 0xE6546B64
    state ^= 16  # the message's length in bytes
    state ^= state >> 16
    state *= 0x85EBCA6B
    state ^= state >> 13
    state *= 0xC2B2AE35
    state ^= state >> 16
    return state
