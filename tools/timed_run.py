"""A `megarl train` whose steps are timed by the wall clock, for the benchmarks beside this file."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

type Step = dict[str, float]


def train(job: str, overrides: list[str]) -> tuple[list[Step], list[Any]]:
    """Each step's metrics, and any dumped samples. `wall` is the time since the step before was shown."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "megarl", "train", job, *overrides, f"run.dir={folder}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            shown = [time.perf_counter()] + [
                time.perf_counter() for line in process.stdout if line.startswith("step ")
            ]
        if process.returncode:
            sys.exit(process.returncode)
        lines = _read(Path(folder, "metrics.jsonl"))
        samples = [sample for path in sorted(Path(folder).glob("samples/*.jsonl")) for sample in _read(path)]
    for line, before, after in zip(lines, shown[:-1], shown[1:], strict=True):
        line["wall"] = after - before
    return lines, samples


def _read(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]
