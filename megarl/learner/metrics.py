"""The sums and counts behind a step's `train/` metrics. They stay on the device until the step ends."""

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.models import Architecture
from megarl.records import Metrics

# A fixed list, so that a pipeline stage with no router or no head still joins the same all-reduce.
_MEANS = (
    "loss",
    "entropy",
    "clip_fraction",
    "importance_clip_fraction",
    "rollout_kl",
    "reference_kl",
    "teacher_kl",
    "logprob_gap_mean",
    "fresh_gap_mean",
    "route_mismatch",
    "aux_loss",
)
# The means whose largest value is reported too, and under which name.
_PEAKS = {"logprob_gap_mean": "logprob_gap_max", "fresh_gap_mean": "fresh_gap_max"}


class MetricAccumulator:
    """Accumulates one step's means over all ranks. Each token must be added on one rank only."""

    def __init__(self, architecture: Architecture, device: torch.device, own_loss: bool = False) -> None:
        """With `own_loss`, the user's loss may add means under names that only some ranks see."""
        self._own: dict[str, Tensor] | None = {} if own_loss else None  # by name, the sum and the count
        self._sums, self._counts, self._peaks = torch.zeros(
            3, len(_MEANS), dtype=torch.float64, device=device
        )
        self._load = self._sums.new_zeros(architecture.num_layers, architecture.num_experts)
        self._moe_layers = list(architecture.moe_layers)

    def add(self, name: str, values: Tensor, count: Tensor | int | None = None) -> None:
        """Add to a mean. Unless `count` says otherwise, each of the values counts once."""
        if name not in _MEANS and self._own is not None:
            totals = self._own.setdefault(name, self._sums.new_zeros(2))
            totals[0] += values.detach().sum(dtype=torch.float64)
            totals[1] += values.numel() if count is None else count
            return
        index, values = _MEANS.index(name), values.detach()
        self._sums[index] += values.sum(dtype=torch.float64)
        self._counts[index] += values.numel() if count is None else count
        if name in _PEAKS and values.numel():
            self._peaks[index] = torch.maximum(self._peaks[index], values.max())

    def add_routes(
        self, layer: int, routes: Tensor, own: Tensor, copies: Tensor, imbalance: Tensor | None
    ) -> None:
        """Count one layer's expert load, and how often its router would have chosen otherwise.

        `routes` [t, top-k] are the experts that were used, and `own` [t, top-k] the router's own choice. A
        row counts as the `copies` [t] tokens that it stands for, so sharing changes none of these metrics.
        `imbalance` is the load-balancing loss, summed over the tokens.
        """
        counted = copies[:, None].expand_as(routes)
        self._load[layer].index_add_(0, routes.flatten(), counted.flatten().double())
        self.add("route_mismatch", (routes[:, :, None] != own[:, None, :]).all(2) * counted, counted.sum())
        if imbalance is not None:
            self.add("aux_loss", imbalance, copies.sum())

    def metrics(self) -> Metrics:
        """Reduce over all ranks, which must all call this. A mean of no values is left out."""
        totals = torch.cat([self._sums, self._counts, self._load.flatten()])
        dist.all_reduce(totals)
        dist.all_reduce(self._peaks, dist.ReduceOp.MAX)
        sums, counts, load = totals.cpu().split([len(_MEANS), len(_MEANS), self._load.numel()])
        metrics = self._own_means()
        for name, total, count, peak in zip(_MEANS, sums, counts, self._peaks.tolist(), strict=True):
            if count:
                metrics[name] = float(total / count)
            if count and name in _PEAKS:
                metrics[_PEAKS[name]] = peak
        if load.any():
            load = load.view_as(self._load)[self._moe_layers]
            metrics["expert_load_max"] = float((load.amax(1) / load.mean(1)).mean())
            metrics["experts_idle"] = float((load == 0).double().mean())
        return {f"train/{name}": value for name, value in metrics.items()}

    def _own_means(self) -> Metrics:
        if self._own is None:
            return {}
        by_rank: list[dict[str, Tensor]] = [{}] * dist.get_world_size()
        dist.all_gather_object(by_rank, {name: totals.cpu() for name, totals in self._own.items()})
        names = sorted({name for theirs in by_rank for name in theirs})
        totals = {
            name: torch.stack([each[name] for each in by_rank if name in each]).sum(0) for name in names
        }
        return {name: float(total / count) for name, (total, count) in totals.items() if count}
