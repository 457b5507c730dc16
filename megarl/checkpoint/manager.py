"""Saving and restoring the learner, the source of batches and the loop's timers as one checkpoint.

A checkpoint is written into a staging folder, and gets its final name only once all of it is on disk. So
a run that is killed at any moment resumes from weights and a ledger of prompts that belong to one step.
"""

import contextlib
import errno
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from megarl.checkpoint.manifest import RUN_STATE, Manifest
from megarl.checkpoint.timers import Timer
from megarl.cluster.peers import Peers
from megarl.config.schema import CheckpointConfig, Config
from megarl.errors import DamagedFile, MegarlError
from megarl.models.assets import copy_assets
from megarl.rundir.checkpoints import CheckpointStore
from megarl.storage.checksums import check_files, write_checksums


class LearnerState(Protocol):
    """The learner's part of a checkpoint: weights and optimizer."""

    def save(self, folder: Path, background: bool = False) -> None: ...

    def finish_save(self, block: bool) -> bool: ...

    def load(self, folder: Path) -> None: ...


class BatchSourceState(Protocol):
    """The part of a checkpoint that says which prompts were trained, with the samples not yet trained."""

    def save(self, folder: Path) -> None: ...

    def restore(self, folder: Path, *, keep_samples: bool) -> None: ...


@dataclass(frozen=True)
class ResumePoint:
    """Where this start of the run begins: at its latest checkpoint, at `run.branch_from`, or at the model."""

    model: Path
    manifest: Manifest  # of the present config
    checkpoint: Path | None = None
    saved: Manifest | None = None  # the checkpoint's

    @classmethod
    def find(cls, config: Config, model: Path, store: CheckpointStore) -> "ResumePoint":
        """Look for a checkpoint, and raise if this config may not continue from it."""
        manifest = Manifest.fresh(config, model)
        complete = store.complete()
        if not complete and (parent := config.run.branch_from):
            complete = [Path(parent).expanduser().absolute()]
        if not complete:
            return cls(model, manifest)
        saved = Manifest.read(complete[-1])
        with _advising_an_earlier(complete[-1], store):
            check_files(complete[-1])
        manifest.check_continues(saved, complete[-1])
        return cls(model, manifest, complete[-1], saved)

    @property
    def step(self) -> int:
        return self.saved.step if self.saved else 0

    @property
    def keeps_samples(self) -> bool:
        """Whether the saved samples are what the present config would have generated."""
        return not (self.saved and self.manifest.sampling_changes(self.saved))


class CheckpointManager:
    """Writes and loads a run's checkpoints. All ranks call each method together."""

    def __init__(
        self,
        config: CheckpointConfig,
        dtype: str,
        ranks: Peers,
        store: CheckpointStore,
        resume_point: ResumePoint,
        learner: LearnerState,
        batches: BatchSourceState,
    ) -> None:
        """`dtype` is that of the learner's weights, which a checkpoint's `config.json` states."""
        self._background, self._dtype = config.background, dtype
        self._ranks, self._store, self._resume_point = ranks, store, resume_point
        self._learner, self._batches = learner, batches
        self._saved_step = resume_point.step
        self._staged: Path | None = None  # the checkpoint that is being written

    def restore(self, timers: Mapping[str, Timer]) -> int:
        """Load the resume point's checkpoint if it has one, and return the last step trained."""
        checkpoint, saved = self._resume_point.checkpoint, self._resume_point.saved
        if checkpoint and saved:
            with _advising_an_earlier(checkpoint, self._store):
                self._learner.load(checkpoint)
            self._batches.restore(checkpoint / RUN_STATE, keep_samples=self._resume_point.keeps_samples)
            for name, timer in timers.items():
                if name in saved.timers:  # format 1 has none for exports
                    timer.restore(saved.timers[name])
        return self._resume_point.step

    def save(self, step: int, timers: Mapping[str, Timer]) -> None:
        """Write this step's checkpoint unless there is one. In the background, it counts after `finalize`."""
        if step == self._saved_step:
            return
        self.finalize(block=True)
        with self._explaining_failure():
            self._staged = self._ranks.run_on_rank0(lambda: self._stage(step, timers))
            self._batches.save(self._staged / RUN_STATE)
            self._learner.save(self._staged, background=self._background)
        self._saved_step = step
        self.finalize(block=not self._background)

    def finalize(self, *, block: bool) -> None:
        """Give the checkpoint that is being written its final name, once it is complete."""
        with self._explaining_failure():
            if (staged := self._staged) and (not self._background or self._learner.finish_save(block)):
                self._ranks.barrier()
                self._ranks.run_on_rank0(lambda: self._commit(staged))
                self._staged = None

    def _commit(self, staged: Path) -> None:
        write_checksums(staged)
        self._store.commit(staged)

    def _stage(self, step: int, timers: Mapping[str, Timer]) -> Path:
        """Make the staging folder, with the model's config and tokenizer and the manifest."""
        staged = self._store.stage(step)
        (staged / RUN_STATE).mkdir()
        copy_assets(self._resume_point.model, staged, dtype=self._dtype)
        states = {name: timer.state() for name, timer in timers.items()}
        replace(self._resume_point.manifest, step=step, timers=states).write(staged)
        return staged

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        """Turn an error that a full disk caused into a message, and remove the half-written checkpoint."""
        try:
            yield
        except BaseException as error:  # torch's CheckpointException is not an Exception
            full = self._staged is not None and shutil.disk_usage(self._staged.parent).free < 1 << 20
            if not full and not (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)):
                raise
            with contextlib.suppress(OSError):  # other ranks may be doing the same
                self._store.sweep()
            whole = self._store.complete()
            left = (
                f"{whole[-1]} is whole, and the same command resumes from it"
                if whole
                else "there is none before it"
            )
            raise MegarlError(f"the disk is full, so a checkpoint could not be written; {left}") from error


@contextlib.contextmanager
def _advising_an_earlier(checkpoint: Path, store: CheckpointStore) -> Iterator[None]:
    """Add to the report of a damaged file how to go on. Going back loses steps, so the user decides."""
    try:
        yield
    except DamagedFile as error:
        earlier = [path for path in store.complete() if path != checkpoint]
        advice = (
            f"Move {checkpoint.name} away to resume from the checkpoint before it, {earlier[-1].name}."
            if earlier
            else "There is no checkpoint before it: restore the file from a copy, or begin a new run.dir."
        )
        raise DamagedFile(f"{error}\n{advice}") from error
