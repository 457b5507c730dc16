"""The models that a run keeps in `exports/`: one every so often, and the best by some metric."""

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path

from megarl.cluster.peers import Peers
from megarl.config.schema import ExportConfig
from megarl.records import Metrics
from megarl.rundir.naming import by_step, step_name
from megarl.weights.export import RECORD


class Exports:
    """All ranks call each method together. `write` exports the present weights, with a record of them."""

    def __init__(
        self, config: ExportConfig, folder: Path, ranks: Peers, write: Callable[[Path, Metrics], None]
    ) -> None:
        self._config, self._folder, self._ranks, self._write = config, folder, ranks, write
        self._best = folder / "best"
        self._metric = (config.best or "").removeprefix("-")
        self._sign = -1 if self._metric != config.best or self._metric.endswith("/loss") else 1
        self._to_beat = ranks.run_on_rank0(self._recover)

    def periodic(self, step: int) -> None:
        self._write(self._folder / step_name(step), {"step": step})
        self._ranks.run_on_rank0(self._prune)

    def offer(self, step: int, metrics: Metrics) -> None:
        """Export the present weights as the best, if these metrics of theirs say so."""
        if not self._config.best:
            return
        value = self._ranks.broadcast(metrics.get(self._metric, math.nan))
        if self._sign * value > self._to_beat:
            self._write(self._best, {"step": step, self._metric: value})
            self._to_beat = self._sign * value

    def _recover(self) -> float:
        """Clear what a killed export left, and return the value that the next best must exceed."""
        for earlier in self._folder.glob("*.earlier"):  # killed between the two renames, or after them
            if not (model := earlier.with_suffix("")).exists():
                earlier.rename(model)
        for draft in self._folder.glob("*.partial"):
            shutil.rmtree(draft)
        record = json.loads((self._best / RECORD).read_bytes()) if (self._best / RECORD).exists() else {}
        return float(self._sign * record[self._metric]) if self._metric in record else -math.inf

    def _prune(self) -> None:
        for old in list(by_step(self._folder).values())[: -self._config.keep] if self._config.keep else ():
            shutil.rmtree(old.rename(old.with_suffix(".partial")))  # so that half of one is never a model
