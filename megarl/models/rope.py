"""Rotary position embeddings, and the two ways of stretching them that we implement."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's scaling, which slows the pairs of dimensions that rotate slowly by `factor`.

    A pair that turns fewer than `low_turns` times over the original context is slowed fully, one that turns
    more than `high_turns` times is left alone, and those between are blended.
    """

    factor: float
    original_positions: int
    low_turns: float
    high_turns: float

    def kept(self, pair: int, rope: "Rope") -> float:
        """The share of a pair's frequency that is left unstretched, before clamping to [0, 1]."""
        turns = self.original_positions * rope.base ** (-2 * pair / rope.dims) / (2 * math.pi)
        return (turns - self.low_turns) / (self.high_turns - self.low_turns)


@dataclass(frozen=True)
class YarnScaling:
    """YaRN's scaling, which blends likewise from `beta_slow` to `beta_fast` turns, and scales attention."""

    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    mscale: float
    mscale_all_dim: float
    truncate: bool = True  # the blend begins and ends at whole pairs

    def kept(self, pair: int, rope: "Rope") -> float:
        """The share of a pair's frequency that is left unstretched, before clamping to [0, 1]."""

        def pair_with(turns: float) -> float:
            return rope.dims / 2 * math.log(self.original_positions / (2 * math.pi * turns), rope.base)

        low, high = pair_with(self.beta_fast), pair_with(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, rope.dims - 1)
        return 1 - (pair - low) / ((high - low) or 1e-3)

    @property
    def amplitude(self) -> float:
        """The factor on the rotated parts of queries and keys."""
        slope = 0.1 * math.log(max(self.factor, 1.0))
        return (1 + slope * self.mscale) / (1 + slope * self.mscale_all_dim)


@dataclass(frozen=True)
class Rope:
    """A model's rotary position embedding. Before scaling, pair i has frequency base ** (-2 i / dims)."""

    base: float
    dims: int  # how many of each head's dimensions rotate
    scaling: Llama3Scaling | YarnScaling | None = None

    def stretches(self) -> list[float]:
        """For each pair of dimensions, the factor that scaling puts on its frequency."""
        if self.scaling is None:
            return [1.0] * (self.dims // 2)
        kept = (min(max(self.scaling.kept(pair, self), 0.0), 1.0) for pair in range(self.dims // 2))
        return [share + (1 - share) / self.scaling.factor for share in kept]
