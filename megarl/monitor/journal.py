"""All that a run records about its steps: the files in its folder, and the trackers."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from megarl.config.schema import Config
from megarl.monitor.history import History
from megarl.monitor.samples import Snapshot
from megarl.monitor.trackers import open_trackers
from megarl.records import Metrics
from megarl.runfolder import RunFolder


def snapshots(folder: RunFolder) -> History:
    return History(folder.path / "snapshots.jsonl")


def trajectories(folder: RunFolder, step: int) -> Path:
    return folder.path / "eval" / f"step_{step:06d}.jsonl"


class Journal:
    def __init__(self, config: Config, folder: RunFolder, step: int) -> None:
        """It goes on from `step`, and forgets what a run that was killed had recorded after that."""
        self._folder = folder
        snapshots(folder).keep_through(step)
        for path in trajectories(folder, step).parent.glob("step_*.jsonl"):
            number = path.stem.removeprefix("step_")
            if number.isdigit() and int(number) > step:
                path.unlink()
        name = config.monitor.wandb.name or folder.path.name
        self._trackers = open_trackers(
            config.monitor, folder.path, name, config.model_dump(), folder.metrics.read()
        )

    def record(self, step: int, metrics: Metrics, dropped: list[Any], snapshot: Snapshot | None) -> None:
        self._folder.dropped.append(step, dropped)
        snapshots(self._folder).append(step, [asdict(snapshot)] if snapshot else [])
        self._folder.metrics.append(step, [metrics])
        for tracker in self._trackers:
            tracker.log(step, metrics)

    def close(self, failed: bool) -> None:
        for tracker in self._trackers:
            tracker.close(failed)
