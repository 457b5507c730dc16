"""Measures whole training steps on a CPU, against TRL.

Times are wall-clock times, so run it on an idle machine. docs/performance.md has the method.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import typer
from random_moe import RANDOM_MOE
from timed_run import Step, train

from megarl.examples import write_rows
from megarl.examples.models import save_model

_WARM_UP = 1  # steps
# A token for each character, and two special ones. A random model then hardly ever stops by itself.
_CHARACTERS = "".join(chr(0x4E00 + number) for number in range(RANDOM_MOE["vocab_size"] - 2))


def main(
    groups: int = 16,
    size: int = 8,
    prompt: int = 300,
    response: int = 24,
    max_tokens: int = 1024,
    steps: int = 3,
    threads: int = len(os.sched_getaffinity(0)),
) -> None:
    """The same synchronous job on a random MoE, under megarl and then under TRL."""
    with tempfile.TemporaryDirectory() as folder:
        job = _write_job(Path(folder), groups * steps, prompt)
        overrides = [
            f"run.steps={steps}",
            f"cluster.threads={threads}",
            f"rollout.prompts_per_step={groups}",
            f"rollout.group_size={size}",
            f"rollout.max_new_tokens={response}",
            f"learner.max_tokens_per_microbatch={max_tokens}",
        ]
        ours, theirs = train(job, overrides)[0][_WARM_UP:], _train_trl(job, overrides, threads)[_WARM_UP:]
    computed = median(step["train/computed_tokens"] for step in ours)
    print(f"{threads} threads; medians of {len(ours)} steps; megarl computes {computed:.0f} tokens")
    print(f"{'':22}{'megarl':>10}{'TRL':>10}{'ratio':>8}")
    rows = {
        "tokens in a batch": ("rollout/tokens", [s["tokens"] for s in theirs]),
        "training, s": ("perf/train_seconds", [s["step"] - s["generate"] for s in theirs]),
        "generation, s": ("perf/generate_seconds", [s["generate"] for s in theirs]),
        "whole step, s": ("wall", [s["step"] for s in theirs]),
    }
    for name, (key, values) in rows.items():
        mine, peer = median(s[key] for s in ours), median(values)
        print(f"{name:22}{mine:10.2f}{peer:10.2f}{mine / peer:8.2f}")
    shares = [1 - (s["perf/generate_seconds"] + s["perf/update_seconds"]) / s["wall"] for s in ours]
    sync = median(s["perf/sync_seconds"] / s["wall"] for s in ours)
    print(f"overhead {median(shares):.1%} of a step; sync {sync:.1%}")


def parity(response: str) -> float:
    return sum(map(ord, response)) % 2


def _write_job(folder: Path, rows: int, prompt: int) -> str:
    sizes = {key: value for key, value in RANDOM_MOE.items() if key != "vocab_size"}
    save_model(folder / "model", _CHARACTERS, (), None, **sizes)
    choose = random.Random(0).choices
    write_rows(
        folder / "train.jsonl", ({"prompt": "".join(choose(_CHARACTERS, k=prompt))} for _ in range(rows))
    )
    job = {
        "run": {"dir": "unused", "device": "cpu"},
        "model": {"path": str(folder / "model")},
        "data": {"train": str(folder / "train.jsonl")},
        "reward": {"function": f"{__file__}:parity"},
        "rollout": {"max_staleness": 0},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return str(folder / "job.yaml")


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
    typer.run(main)
