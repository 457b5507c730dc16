"""What a person watching a run sees."""

import contextlib
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TextIO, cast

import rich.console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from megarl.errors import printable
from megarl.records import Metrics
from megarl.rewards.scores import FAILURES, PENALISED
from megarl.rundir.samples import Example, excerpt

# The label, metric and format of each figure in a step's line.
_FIGURES = (
    ("reward", "rollout/reward", ".3f"),
    ("teacher kl", "train/teacher_kl", ".3f"),
    ("length", "rollout/response_tokens", ".0f"),
    ("cut", "rollout/truncated", ".0%"),
    ("entropy", "train/entropy", ".2f"),
    ("gap", "train/logprob_gap_max", ".1e"),
    ("stale", "rollout/staleness_max", ".0f"),
    ("grad", "train/grad_norm", "<7.3g"),
)
_SHOWN_CHARACTERS = 240
STEP_PHASES = ("wait", "train", "sync")


class _Expendable:
    """A stream whose loss does not end the run. After a hang-up every write fails, and it has yet to save."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Console:
    """Prints a line for each step. On a terminal, and given a number of `steps`, it adds a progress bar."""

    def __init__(self, stream: TextIO, steps: int | None, log: Path | None = None) -> None:
        """Every line is also appended to `log`, with its time."""
        self._log = log
        self._console = rich.console.Console(
            file=cast(TextIO, _Expendable(stream)), soft_wrap=True, highlight=False, markup=False, emoji=False
        )
        self._steps = steps
        self._progress = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("elapsed,"),
            TimeRemainingColumn(),
            TextColumn("left  {task.description}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=2,
            speed_estimate_period=3600,
        )
        self._task = self._progress.add_task("", total=steps)
        if self._console.is_interactive and steps:
            self._progress.start()
            self._console.show_cursor(True)  # or a killed run would leave the terminal without one

    def close(self) -> None:
        if self._console.is_interactive:
            self._progress.stop()

    def say(self, message: str, style: str = "") -> None:
        """Print a message as plain text: neither markup nor control characters in it have any effect."""
        self._print(Text(printable(message, keep="\n"), style))

    def doing(self, activity: str) -> None:
        """Name the present phase beside the progress bar."""
        self._progress.update(self._task, description=activity)

    def begin(self, step: int) -> None:
        """Start the bar at this step, so that the time left is estimated from the steps after it."""
        self._progress.reset(self._task, completed=step)

    def step(self, step: int, metrics: Metrics) -> None:
        """Print a step's line, and advance the bar."""
        self._progress.update(self._task, completed=step)
        width = len(str(self._steps))
        line = Text(f"step {step:>{width}}/{self._steps}", "")
        supervised = [] if "train/logprob_gap_max" in metrics else [("loss", "train/loss", ".4f")]
        for label, key, form in (*supervised, *_FIGURES):
            if key in metrics:
                line.append(f"  {label} ", "dim").append(format(metrics[key], form))
        shares = {status: metrics.get(f"rollout/reward_{status}", 0) for status in FAILURES}
        for label, share in (("penalised", shares.pop(PENALISED)), ("failed", sum(shares.values()))):
            if share:
                line.append(f"  {label} {share:.0%}" if share >= 0.01 else f"  {label} <1%", "yellow")
        line.append(
            "".join(f"  {name} {metrics[f'perf/{name}_seconds']:.1f}s" for name in STEP_PHASES), "dim"
        )
        left = self._progress.tasks[0].time_remaining
        if left and not self._console.is_interactive:
            line.append(f"  {timedelta(seconds=round(left))} left")
        self._print(line)

    def examples(self, examples: list[Example]) -> None:
        """Print each example's reward, and the ends of its prompt and response."""
        for example in examples:
            prompt, response = (
                printable(excerpt(text, _SHOWN_CHARACTERS)) for text in (example.prompt, example.response)
            )
            parts = (f"    {example.reward:.2f}  ", (prompt, "dim"), "  ->  ", (response, "cyan"))
            self._print(Text.assemble(*parts))

    def _print(self, line: Text) -> None:
        self._console.print(line)
        if self._log:
            log_line(self._log, line.plain)


def log_line(log: Path, text: str) -> None:
    with contextlib.suppress(OSError), log.open("a", errors="backslashreplace") as file:  # as on a full disk
        file.write(f"{datetime.now().astimezone():%F %T}  {text}\n")
