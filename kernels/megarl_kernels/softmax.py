"""A softmax over a sharded vocabulary, from four numbers per row."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

# The peak of no logits. Not -inf, which times a mass of 0 is NaN.
NO_PEAK = torch.finfo(torch.float32).min / 2


class Softmax(NamedTuple):
    """The statistics of R rows' softmax, from which logprob, entropy and their gradients follow.

    Each field is float32 [S, R]: its sums are over the whole vocabulary and, if S is 2, also over each row's
    kept set. Here s = logits - peak. The peak is never added back to a logarithm, so logits of 1e4 lose
    nothing to rounding.
    """

    peak: Tensor  # the largest logit
    mass: Tensor  # sum(exp(s))
    moment: Tensor  # sum(s * exp(s))
    target_logit: Tensor

    @classmethod
    def over_shards(cls, stats: Tensor, group: dist.ProcessGroup | None) -> "Softmax":
        """Join each rank's `stats` [4, S, R] in one collective. Every rank gets the same bits."""
        if group is None:
            return cls(*stats)
        # A sum with zeros is an all-gather whose name and shapes are the same in every torch and transport.
        shards = stats.new_zeros(4, dist.get_world_size(group), *stats.shape[1:])
        shards[:, dist.get_rank(group)] = stats
        dist.all_reduce(shards, group=group)
        peaks, masses, moments, target_logits = shards
        peak = peaks.amax(0)
        drop = peaks - peak
        decay = drop.exp()
        moment = (decay * (moments + drop * masses)).sum(0)
        return cls(peak, (decay * masses).sum(0), moment, target_logits.sum(0))

    def results(self) -> tuple[Tensor, ...]:
        """Return each row's target logprob, its entropy and, with kept sets, its kept logprob: all [R]."""
        log_mass = self.mass.log()
        logprob, *kept_logprob = map(torch.sub, self.target_logit - self.peak, log_mass)
        return logprob, log_mass[0] - self.moment[0] / self.mass[0], *kept_logprob

    def gradient_terms(self, d_logprob: Tensor, d_entropy: Tensor, *d_kept_logprob: Tensor) -> Tensor:
        """Return the [4, S, R] terms of the logits' gradient, each [4, R] as `Backend.row_grad` takes them.

        With p = exp(s) / mass, d logprob = one_hot - p and d entropy = p * (moment / mass - s).
        """
        d_logprob = torch.stack([d_logprob, *d_kept_logprob])
        d_entropy = torch.stack([d_entropy, *map(torch.zeros_like, d_kept_logprob)])
        constant = (d_entropy * (self.moment / self.mass) - d_logprob) / self.mass
        return torch.stack([self.peak, constant, -d_entropy / self.mass, d_logprob])


def stats_of_no_columns(logits: Tensor) -> Tensor:
    """Return the [4, R] statistics of a shard that is all padding."""
    stats = logits.new_zeros(4, len(logits))
    stats[0] = NO_PEAK
    return stats
