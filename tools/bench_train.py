"""Measures whole training steps on a CPU, against TRL.

Times are wall-clock times, so run it on an idle machine. docs/performance.md has the method.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import typer
from timed_run import Step, train

app = typer.Typer(add_completion=False)
_WARM_UP = 2  # steps


@app.command()
def recipe(steps: int = 14, rounds: int = 2, threads: int = len(os.sched_getaffinity(0))) -> None:
    """The SmolLM2 recipe, under megarl and under TRL in turn."""
    ours: list[Step] = []
    theirs: list[Step] = []
    for seed in range(rounds):
        overrides = [f"run.steps={steps}", f"run.seed={seed}", f"cluster.threads={threads}", "data.eval=null"]
        ours += train("smollm2", overrides)[0][_WARM_UP:]
        theirs += _train_trl("smollm2", overrides, threads)[_WARM_UP:]
    ours, theirs = [s for s in ours if s["train/grad_norm"]], [s for s in theirs if s["grad_norm"]]
    if not ours or not theirs:
        sys.exit("one side had no step with a gradient; raise --steps")
    print(f"{threads} threads; medians of {len(ours)} and {len(theirs)} steps with a gradient")
    print(f"{'':22}{'megarl':>8}{'TRL':>8}{'ratio':>8}")
    rows = {
        "tokens in a batch": ("rollout/tokens", [s["tokens"] for s in theirs]),
        "training, s": ("perf/train_seconds", [s["step"] - s["generate"] for s in theirs]),
        "generation, s": ("perf/generate_seconds", [s["generate"] for s in theirs]),
        "whole step, s": ("wall", [s["step"] for s in theirs]),
    }
    for name, (key, values) in rows.items():
        mine, peer = median(s[key] for s in ours), median(values)
        print(f"{name:22}{mine:8.2f}{peer:8.2f}{mine / peer:8.2f}")
    shares = [1 - (s["perf/generate_seconds"] + s["perf/update_seconds"]) / s["wall"] for s in ours]
    sync = median(s["perf/sync_seconds"] / s["wall"] for s in ours)
    print(
        f"overhead {median(shares):.1%} of a step ({min(shares):.1%} to {max(shares):.1%}); sync {sync:.1%}"
    )


def _train_trl(job: str, overrides: list[str], threads: int) -> list[Step]:
    with tempfile.NamedTemporaryFile() as out:
        command = [sys.executable, str(Path(__file__).with_name("bench_trl.py")), out.name, job, *overrides]
        settings = {"OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"TRL failed; docs/performance.md says how to install it.\n{done.stderr[-2000:]}")
        steps: list[Step] = json.load(out)
    return steps


if __name__ == "__main__":
    app()
