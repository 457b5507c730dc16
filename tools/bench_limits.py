"""Tries each limit of docs/limits.md just past it, and each kind of input at ten times its usual size.

Every trial runs in a forked process with a cap on processor time and on memory. Its input is made first,
and is not measured. The command exits with 1 if a limit does not hold, or a cost outgrows its job.
"""

import ctypes
import multiprocessing
import os
import re
import resource
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from limit_trials import BELOW, PAST, Action

from megarl.data.tokenizer import TooLong, import_without_torch
from megarl.errors import MegarlError

SECONDS, MIB = 30, 2048  # the caps: processor time, and address space beyond that of the imports
# Ten times the job may cost twenty times as much. Costs below the floors are noise, and count as the floors.
MOST_GROWTH, FLOOR_SECONDS, FLOOR_MIB = 20, 0.01, 4


class Cost(NamedTuple):
    """What a trial took, and the start of its result or refusal."""

    seconds: float
    mib: float
    outcome: str
    refused: bool = False


def measure(make: Callable[[], Action]) -> Cost:
    """Run one trial in a process of its own. One that hits a cap has an infinite cost."""
    context = multiprocessing.get_context("fork")
    results, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=lambda: sender.send(_capped(make, folder)))
        child.start()
        sender.close()
        try:
            return results.recv()
        except EOFError:
            return Cost(float("inf"), float("inf"), "it crashed, or hit a cap", refused=True)
        finally:
            child.join()


def _capped(make: Callable[[], Action], folder: str) -> Cost:
    os.chdir(folder)
    action = make()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed would hide what the action takes
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    seconds, mib = _seconds(), _mib("VmRSS")
    caps = {resource.RLIMIT_CPU: seconds + SECONDS, resource.RLIMIT_AS: (_mib("VmSize") + MIB) * 2**20}
    for kind, cap in caps.items():
        resource.setrlimit(kind, (int(cap), resource.getrlimit(kind)[1]))
    try:
        outcome = action()
    except (MegarlError, TooLong) as error:
        outcome = error
    seconds, mib = _seconds() - seconds, _mib("VmHWM") - mib
    text = str(outcome)[:500] if isinstance(outcome, Exception | str | float | list) else ""
    return Cost(seconds, mib, text, isinstance(outcome, Exception))


def _seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main(only: Annotated[str, typer.Option(help="Run the trials whose names match this.")] = "") -> None:
    import_without_torch()
    failures = 0
    for name, (make, refusal) in PAST.items():
        if re.search(only, name):
            cost = measure(make)
            holds = bool(re.search(refusal, cost.outcome))
            failures += not holds
            verdict = "holds" if holds else f"FAILS: {cost.outcome!r}"
            print(f"past   {name:46} {cost.seconds:5.2f} s {cost.mib:4.0f} MiB  {verdict}", flush=True)
    for name, (make_of_size, size) in BELOW.items():
        if re.search(only, name):
            usual, large = (measure(partial(make_of_size, n)) for n in (size, 10 * size))
            holds = not (usual.refused or large.refused)
            holds &= large.seconds <= MOST_GROWTH * max(usual.seconds, FLOOR_SECONDS)
            holds &= large.mib <= MOST_GROWTH * max(usual.mib, FLOOR_MIB)
            failures += not holds
            costs = f"{usual.seconds:5.2f} -> {large.seconds:5.2f} s {usual.mib:4.0f} -> {large.mib:4.0f} MiB"
            verdict = "holds" if holds else f"FAILS: {large.outcome!r}"
            print(f"x 10   {name:46} {size:9,} {costs}  {verdict}", flush=True)
    raise typer.Exit(1 if failures else 0)


if __name__ == "__main__":
    typer.run(main)
