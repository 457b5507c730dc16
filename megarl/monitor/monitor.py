"""Everything that the loop shows or records goes through the `Monitor`.

It times the loop's phases, warns of stalls and of steps that teach nothing, and passes each step on to
the `Console` (for people) and the `Journal` (the run's files and the trackers).
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator

from megarl.config.monitor import MonitorConfig
from megarl.config.schema import Config
from megarl.monitor.console import STEP_PHASES, Console
from megarl.monitor.journal import Journal
from megarl.records import UNUSABLE, DroppedPrompt, DropReason, Metrics
from megarl.rewards.failures import is_worth_saying
from megarl.rewards.scores import FAILURES
from megarl.rundir.folder import RunFolder
from megarl.rundir.samples import Example, Snapshot, is_shown

# The loop's phases, and what the console calls them.
_ACTIVITIES = {
    "load": "loading the model",
    "servers": "waiting for the servers to start",
    "wait": "waiting for rollouts",
    "train": "training",
    "sync": "sending weights",
    "eval": "evaluating",
    "checkpoint": "writing a checkpoint",
    "export": "exporting the model",
}
_STEPS_WITHOUT_SIGNAL = 10  # in a row, between warnings


def describe_evaluation(metrics: Metrics) -> str:
    """Word an evaluation: its reward, the prompts left out or unscored, and a line for each set."""
    notes = [f"{metrics['eval/prompts']:.0f} prompts"]
    if metrics["eval/too_long"]:
        notes.append(f"without {metrics['eval/too_long']:.0f} that are too long")
    if rejected := metrics.get("eval/rejected"):  # The results of an older run do not have it.
        notes.append(f"without {rejected:.0f} that cannot be templated")
    if failed := sum(metrics.get(f"eval/reward_{status}", 0) for status in FAILURES):
        notes.append(f"{failed:.1%} not scored and counted as 0")

    def figures(prefix: str) -> str:
        reward = f"{metrics[prefix + 'reward']:.3f}"
        # The metrics list pass@k by rising k, and the largest is shown.
        *_, largest = (key.removeprefix(prefix) for key in metrics if key.startswith(f"{prefix}pass@"))
        return reward if largest == "pass@1" else f"{reward}, {largest} {metrics[prefix + largest]:.3f}"

    names = [
        key[len("eval/") : -len("/reward")]
        for key in metrics
        if key.endswith("/reward") and "/score/" not in key
    ]
    lines = [f"\n  {name}: {figures(f'eval/{name}/')}" for name in names if name]
    return f"{figures('eval/')} ({', '.join(notes)})" + "".join(lines)


class Monitor:
    """Times the loop's phases, and shows and records its steps. Only rank 0's has a console or writes."""

    def __init__(self, config: MonitorConfig, folder: RunFolder, console: Console | None) -> None:
        self.detail = ""  # the state of the rollout side, for a stall's message
        self._config, self._folder, self._console = config, folder, console
        self._seconds: dict[str, float] = {}  # that each phase took, the last time it ran
        self._steps_without_signal, self._dropped = 0, Counter[DropReason]()
        self._journal: Journal | None = None

    @contextlib.contextmanager
    def recording(self, config: Config) -> Iterator[None]:
        """Keep the journal open, and tell the trackers at the end whether the run failed."""
        self._journal = Journal(config, self._folder) if self._console else None
        failed = True
        try:
            yield
            failed = False
        finally:
            if self._journal:
                self._journal.close(failed)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time one of the loop's phases, and warn every `monitor.stall_seconds` for as long as it lasts."""
        start, over = time.perf_counter(), threading.Event()
        if self._console:
            self._console.doing(_ACTIVITIES[name])
            threading.Thread(target=self._warn_of_stall, args=(name, start, over), daemon=True).start()
        try:
            yield
        finally:
            over.set()
            self._seconds[name] = time.perf_counter() - start

    def say(self, message: str, style: str = "") -> None:
        if self._console:
            self._console.say(message, style)

    def warn(self, message: str) -> None:
        self.say(f"warning: {message}", "yellow")

    def rollout_status(self, summary: str, notices: list[str]) -> None:
        """Show the rollout side's notices, and keep its summary for the next warning of a stall."""
        self.detail = summary
        for notice in notices:
            self.warn(notice)

    def begin(self, step: int) -> None:
        """Start the progress bar, with this many steps already trained."""
        if self._console:
            self._console.begin(step)

    def trained(
        self,
        step: int,
        metrics: Metrics,
        examples: list[Example],
        dropped: list[DroppedPrompt],
        snapshot: Snapshot | None,
    ) -> None:
        """Show and record a step. Its line of metrics stays open until `complete_step` or `evaluated`."""
        seconds = {name: self._seconds[name] for name in STEP_PHASES}
        seconds["step"] = sum(seconds.values())
        metrics = metrics | {f"perf/{name}_seconds": value for name, value in seconds.items()}
        if self._journal:
            self._journal.begin_step(step, metrics, dropped, snapshot)
        if self._console:
            self._console.step(step, metrics)
            if is_shown(step):
                self._console.examples(examples)
        if metrics.get("train/skipped_updates"):
            self.warn(f"step {step} skipped an update, whose gradient was not finite")
        self._steps_without_signal = (
            0
            if metrics.get("rollout/signal", 1) or "train/teacher_kl" in metrics
            else self._steps_without_signal + 1
        )
        if self._steps_without_signal and self._steps_without_signal % _STEPS_WITHOUT_SIGNAL == 0:
            self.warn(
                f"for {self._steps_without_signal} steps the responses to each prompt have all had the same "
                f"reward (now {metrics['rollout/reward']:.3g} on average), so there is nothing to learn from"
            )
        self._warn_of_drops(dropped)

    def complete_step(self) -> None:
        """Add the latest step's line to `metrics.jsonl`, as no evaluation will join it."""
        if self._journal:
            self._journal.complete_step({})

    def evaluated(self, step: int, metrics: Metrics, examples: list[Example]) -> None:
        """Show an evaluation, and complete its step's line with it."""
        if self._journal:
            self._journal.complete_step(
                {"step": step} | metrics | {"perf/eval_seconds": self._seconds["eval"]}
            )
        if "eval/loss" in metrics:
            self.say(f"held-out loss at step {step}: {metrics['eval/loss']:.4f}", "bold")
        if "eval/reward" in metrics:
            self.say(f"held-out reward at step {step}: {describe_evaluation(metrics)}", "bold")
        if self._console:
            self._console.examples(examples)

    def stopped(self, step: int) -> None:
        """Say that the run ends before its last step, with all that it has trained in a checkpoint."""
        self.say(f"Stopped after step {step}. The same command goes on from there.", "bold")

    def finished(self, step: int) -> None:
        """Say that the run is complete, and where its model is."""
        if self._console:
            rewards = [line["eval/reward"] for line in self._folder.metrics.read() if "eval/reward" in line]
            change = f" Held-out reward went from {rewards[0]:.3f} to {rewards[-1]:.3f}." if rewards else ""
            self.say(f"Trained {step} steps.{change}\nThe model is in {self._folder.hf}", "bold green")

    def _warn_of_drops(self, dropped: list[DroppedPrompt]) -> None:
        """Warn of prompts that can never be used."""
        for drop in dropped:
            self._dropped[drop.reason] += 1
            if drop.reason in UNUSABLE and is_worth_saying(count := self._dropped[drop.reason]):
                self.warn(
                    f"prompts skipped so far as {drop.reason}: {count} ({drop.detail}). "
                    f"{self._folder.dropped.path.name} lists them"
                )

    def _warn_of_stall(self, name: str, start: float, over: threading.Event) -> None:
        while not over.wait(self._config.stall_seconds):
            detail = f" ({self.detail})" if self.detail and name in ("servers", "wait", "eval") else ""
            self.warn(f"still {_ACTIVITIES[name]} after {time.perf_counter() - start:.0f} s{detail}")
