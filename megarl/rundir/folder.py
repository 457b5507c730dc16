"""The paths in a run's folder, and the lock that keeps it to one run at a time."""

import fcntl
import json
import os
import time
from pathlib import Path

from megarl.config.distribution import version
from megarl.errors import MegarlError
from megarl.rundir.history import History
from megarl.rundir.naming import by_step, check_format, step_name

FORMAT = 1
# The time at which the user's command began. A STOP file from before then was meant for an earlier start.
STARTED_VARIABLE = "MEGARL_STARTED"
_CLAIM_SECONDS = 5  # how long to wait for the lock, which a run that was just killed may still have


def note_start() -> None:
    """On a rank: note that the run starts now, unless its launcher has given an earlier time."""
    # After a restart by torchrun, any STOP is meant for this run.
    restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    os.environ.setdefault(STARTED_VARIABLE, "0" if restarted else str(time.time()))


class RunFolder:
    """The files of `run.dir`. Creating this object writes nothing."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.yaml"
        self.config_history = self.path / "config_history"
        self.logs = self.path / "logs"
        self.console = self.logs / "console.log"
        self.failed = self.path / "failed"  # the transcripts of agents' episodes that failed
        self.exports = self.path / "exports"
        self.checkpoints = self.path / "checkpoints"
        self.hf = self.path / "hf"
        self.adapter = self.path / "adapter"
        self.exported_step = self.path / ".exported"  # holds the step whose weights are in `hf`
        self.metrics = History(self.path / "metrics.jsonl")
        self.dropped = History(self.path / "dropped.jsonl")
        self.snapshots = History(self.path / "snapshots.jsonl")
        self.sync = self.path / "sync"
        # The folders in which a run deletes or replaces models. An export passes through the two beside `hf`.
        beside = self.path / "hf.partial", self.path / "hf.earlier"
        self.replaced = (self.checkpoints, self.exports, self.hf, *beside)
        self._held_out = self.path / "eval"
        self._samples = self.path / "samples"
        self._marker = self.path / "run.json"
        self._stop = self.path / "STOP"

    def samples(self, step: int) -> Path:
        """The file for the samples that this step trained on."""
        return self._samples / f"{step_name(step)}.jsonl"

    def held_out(self, step: int) -> Path:
        """The file for the responses of the evaluation at this step."""
        return self._held_out / f"{step_name(step)}.jsonl"

    def claim(self) -> None:
        """Lock the folder until this process ends.

        It refuses a folder that another run is using, one from a later megarl, and one that is not a run's
        but has files that a run would overwrite.
        """
        self.check_is_ours()
        self._lock = self._marker.open("a+")
        deadline = time.monotonic() + _CLAIM_SECONDS
        while not self._try_lock():
            if time.monotonic() > deadline:
                raise MegarlError(f"another run is using run.dir {self.path}")
            time.sleep(0.1)
        self._lock.seek(0)
        if not (text := self._lock.read()):
            print(json.dumps({"format": FORMAT, "version": version()}), file=self._lock, flush=True)
        else:
            check_format(self.path, self._format_in(text), FORMAT)

    def check_is_ours(self) -> None:
        """Refuse a folder that is not a run's, but has files that a run would overwrite."""
        histories = (self.metrics, self.dropped, self.snapshots)
        ours = [self.config, *self.replaced, *(history.path for history in histories), self._samples]
        ours += [self.config_history, *by_step(self._held_out, ".jsonl").values()]
        found = [str(path.relative_to(self.path)) for path in ours if path.exists()]
        if found and not self._marker.exists():
            raise MegarlError(
                f"run.dir {self.path} is not a megarl run, and a run would overwrite its {', '.join(found)}"
            )

    def rewind(self, step: int) -> None:
        """Delete the records of all steps after `step`, from which the run resumes.

        With no checkpoint `step` is 0. Then the metrics of step 0 go too, since it is evaluated again.
        """
        self.metrics.keep_through(step if step > 0 else -1)
        self.dropped.keep_through(step)
        self.snapshots.keep_through(step)
        for folder in (self._samples, self._held_out):
            for number, path in by_step(folder, ".jsonl").items():
                if number > step:
                    path.unlink()

    def request_stop(self) -> None:
        """Ask the run in this folder to stop gracefully, by creating its STOP file."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._stop.touch()

    def stop_requested(self) -> bool:
        return self._stop.exists()

    def take_stop_request(self) -> bool:
        """Whether a stop was requested. It removes the request, so the next run does not stop too."""
        try:
            self._stop.unlink()
        except FileNotFoundError:
            return False
        return True

    def remove_stale_stop(self, started: float) -> bool:
        """Remove a STOP that was written before the time `started`, and say whether there was one."""
        try:
            return self._stop.stat().st_mtime < started and self.take_stop_request()
        except FileNotFoundError:
            return False

    def _format_in(self, marker: str) -> int:
        try:
            return int(json.loads(marker)["format"])
        except (ValueError, KeyError, TypeError):
            raise MegarlError(f"{self._marker} is damaged, or run.dir is not a megarl run") from None

    def _try_lock(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
