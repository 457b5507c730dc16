"""Refusing a start that would destroy earlier work. Nothing here writes."""

import os
from pathlib import Path

import yaml

from megarl.config.schema import CheckpointConfig
from megarl.errors import MegarlError
from megarl.rundir.checkpoints import CHECKPOINTED
from megarl.rundir.folder import RunFolder
from megarl.rundir.naming import by_step


def check_start(folder: RunFolder, model_path: str) -> None:
    """Raise if a run of this model in this folder would overwrite the model, a run or another's files."""
    _check_model_is_safe(folder, model_path)
    folder.check_is_ours()
    if not by_step(folder.checkpoints) and (sign := _sign_of_checkpoints(folder)):
        raise MegarlError(
            f"run.dir {folder.path} had checkpoints ({sign}), and {folder.checkpoints} has none now. "
            "Starting from step 0 would erase the run. Put a checkpoint back, or choose another run.dir"
        )


def _check_model_is_safe(folder: RunFolder, model_path: str) -> None:
    model = Path(os.path.expanduser(model_path))  # noqa: PTH111  (pathlib raises if there is no such user)
    if not model.is_dir():  # a name on the hub
        return
    # The folder, or each of its files, may be a link.
    places = [path.resolve() for path in (model, *filter(Path.is_file, model.iterdir()))]
    for replaced in folder.replaced:
        if any(place.is_relative_to(replaced.resolve()) for place in places):
            raise MegarlError(
                f"model.path {model_path} is in {replaced}, which this run would overwrite. "
                "To train that model further, choose another run.dir"
            )


def _sign_of_checkpoints(folder: RunFolder) -> str | None:
    """What shows that the run has had a checkpoint, or None if it may have ended before its first."""
    if folder.hf.exists() and any(folder.hf.iterdir()):
        return "it holds a finished model in hf/"
    last_step = folder.metrics.last_step() or 0
    # The first release left no marker, so its runs are judged by what follows a checkpoint.
    if (
        (folder.path / CHECKPOINTED).exists()
        or by_step(folder.path / "evaluations")
        or _went_past_a_checkpoint(folder)
    ):
        return f"it has trained {last_step} steps"
    return None


def _went_past_a_checkpoint(folder: RunFolder) -> bool:
    """Whether the metrics go on after a step at which the run's own config called for a checkpoint."""
    try:
        config = CheckpointConfig.model_validate(yaml.safe_load(folder.config.read_bytes())["checkpoint"])
    except (FileNotFoundError, yaml.YAMLError, ValueError, KeyError, TypeError):
        return False
    saves = 2 if config.background else 1  # one in the background is surely whole only once the next is due
    seconds = sum(line.get("perf/step_seconds") or 0 for line in folder.metrics.read()[:-1])
    steps, period = config.every.steps, config.every.seconds
    trained = sum(bool(line["step"]) for line in folder.metrics)  # a branch does not begin at step 1
    if steps and trained > saves * steps:
        return True
    # A long step delays the first of two saves, so time proves nothing of those in the background.
    return bool(period and not config.background and seconds > period)
