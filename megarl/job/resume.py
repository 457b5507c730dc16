"""Deciding where a start of the run begins, making the folder ready for that, and telling the user."""

import os

from megarl.checkpoint.manager import ResumePoint
from megarl.checkpoint.manifest import RUN_STATE
from megarl.config.schema import Config
from megarl.errors import MegarlError
from megarl.learner.lr_schedule import learning_rate
from megarl.monitor.monitor import Monitor
from megarl.rundir.checkpoints import CHECKPOINTED, CheckpointStore
from megarl.rundir.configs import ConfigHistory, changed_settings
from megarl.rundir.folder import STARTED_VARIABLE, RunFolder
from megarl.weights.source import resolve_model


def prepare_folder(
    config: Config, folder: RunFolder, store: CheckpointStore, monitor: Monitor
) -> ResumePoint | None:
    """On rank 0: lock the folder and cut it back to its latest checkpoint. None means nothing is left to do.

    `rundir.safety.check_start` has already refused a folder in which this would destroy something.
    """
    folder.claim()
    if folder.remove_stale_stop(float(os.environ[STARTED_VARIABLE])):
        monitor.say("Removed a STOP file that was left from before this start.")
    point = ResumePoint.find(config, resolve_model(config.model.path, weights=True).absolute(), store)
    if point.step >= config.run.steps:
        return _finish(config, folder, point, monitor)

    if point.checkpoint:
        is_own = point.checkpoint.parent == folder.checkpoints
        monitor.say(f"{'Resuming' if is_own else 'Branching'} from {point.checkpoint}")
        _say_what_changes(config, RunFolder(str(point.checkpoint.parent.parent)), point, monitor)
        if is_own:
            (folder.path / CHECKPOINTED).touch()
    if (recorded := folder.metrics.last_step() or 0) > point.step:
        monitor.say(f"Steps {point.step + 1} to {recorded} are in no checkpoint, and will be trained again.")
    store.sweep()
    folder.rewind(point.step)
    ConfigHistory(folder).record(config, point.step)
    return point


def _finish(config: Config, folder: RunFolder, point: ResumePoint, monitor: Monitor) -> ResumePoint | None:
    """Leave a finished run as it is. Its point is returned only if the final model has yet to be written."""
    monitor.say(
        f"There is nothing to train: this run has trained {point.step} steps, and run.steps is "
        f"{config.run.steps}. Raise that to train on, or choose another run.dir to begin again.",
        "bold",
    )
    if (before := _earlier_config(folder, point, monitor)) and (changes := changed_settings(before, config)):
        monitor.warn("\n  ".join(["these changes have no effect:", *changes]))
    if (folder.metrics.last_step() or 0) < point.step:  # it was killed during the last evaluation
        folder.metrics.keep_through(point.step)
    if _is_exported(folder, point):
        monitor.say(f"The model is in {folder.hf}")
        return None
    monitor.say(f"Writing the model of step {point.step} to {folder.hf}")
    return point


def _is_exported(folder: RunFolder, point: ResumePoint) -> bool:
    """Whether `hf/` has this checkpoint's weights. An export appears whole, or not at all."""
    weights = list(folder.hf.glob("model*.safetensors"))
    if folder.exported_step.exists():
        return bool(weights) and folder.exported_step.read_text().strip() == str(point.step)
    # The first release did not record the step, but an export comes after its checkpoint.
    assert point.checkpoint is not None
    saved = (point.checkpoint / RUN_STATE / "checkpoint.json").stat().st_mtime
    return any(file.stat().st_mtime >= saved for file in weights)


def _say_what_changes(config: Config, folder: RunFolder, point: ResumePoint, monitor: Monitor) -> None:
    if before := _earlier_config(folder, point, monitor):
        if changes := changed_settings(before, config):
            monitor.say("\n  ".join([f"These settings have changed since step {point.step}:", *changes]))
        if jump := _schedule_change(before, config, point.step):
            monitor.warn(jump)
    assert point.saved is not None
    if keys := point.manifest.sampling_changes(point.saved):
        monitor.say(f"Saved samples are generated again, as they may not fit: {', '.join(keys)}.")


def _earlier_config(folder: RunFolder, point: ResumePoint, monitor: Monitor) -> Config | None:
    try:
        return ConfigHistory(folder).of_step(point.step)
    except MegarlError as error:
        monitor.warn(f"the settings that have changed cannot be listed: {error}")
        return None


def _schedule_change(before: Config, now: Config, step: int) -> str | None:
    """Say what becomes of the learning rate after `step`, if its schedule is no longer the same."""
    keys = {"lr", "warmup_steps", "decay", "min_lr"}
    same = before.optimizer.model_dump(include=keys) == now.optimizer.model_dump(include=keys)
    if same and (now.optimizer.decay == "constant" or before.run.steps == now.run.steps):
        return None
    last = learning_rate(step - 1, before.optimizer, before.run.steps)
    following = learning_rate(step, now.optimizer, now.run.steps)
    ratio = f" ({following / last:.2g} times as much)" if last else ""
    decays = now.optimizer.decay != "constant"
    return (
        f"the learning rate goes from {last:.2g} at step {step} to {following:.2g} at step {step + 1}{ratio}"
        + (f", as the {now.optimizer.decay} schedule now spans all {now.run.steps} steps" if decays else "")
    )
