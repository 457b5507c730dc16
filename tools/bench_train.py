"""Measures whole training steps on a CPU: against TRL, and asynchronous against synchronous.

Times are wall-clock times, so run it on an idle machine. docs/performance.md has the method.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from typing import Any

import typer

from megarl.examples import write_rows
from megarl.examples.models import save_model

type Step = dict[str, float]

app = typer.Typer(add_completion=False)
_WARM_UP = 2  # steps
_LONGEST = 144  # tokens: about eight times the median response
_CHARACTERS = "abcdefghijklmnopqrstuv"  # with <pad> and <eos>, a random model stops at 1 token in 24


@app.command()
def recipe(steps: int = 14, rounds: int = 2, threads: int = len(os.sched_getaffinity(0))) -> None:
    """The SmolLM2 recipe, under megarl and under TRL in turn."""
    ours: list[Step] = []
    theirs: list[Step] = []
    for seed in range(rounds):
        overrides = [f"run.steps={steps}", f"run.seed={seed}", f"cluster.threads={threads}", "data.eval=null"]
        ours += _train("smollm2", overrides)[0][_WARM_UP:]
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


@app.command()
def overlap(
    steps: int = 34, staleness: int = 4, prompt_tokens: int = 330, prompts: int = 2, group: int = 4
) -> None:
    """A random MoE whose responses have a long tail. The learner and the server have a thread each."""
    with tempfile.TemporaryDirectory() as folder:
        job = _long_tailed_job(Path(folder), steps, prompt_tokens)
        shape = [f"rollout.prompts_per_step={prompts}", f"rollout.group_size={group}"]
        runs = {age: _train(job, [*shape, f"rollout.max_staleness={age}"]) for age in (0, staleness)}
    seconds = {}
    for age, (lines, samples) in runs.items():
        # At the end there is nothing left to generate, which would flatter the asynchronous run.
        steady = lines[staleness : steps - staleness - 1]
        mean = {key: fmean(line.get(key, 0) for line in steady) for key in steady[0]}
        lengths = [sum(sample["loss_mask"]) for sample in samples]
        spans = [
            len({v for v, m in zip(s["versions"], s["loss_mask"], strict=True) if m}) - 1 for s in samples
        ]
        seconds[age] = mean["wall"] / mean["rollout/tokens"]
        print(
            f"staleness {age}: {mean['wall']:.2f} s for {mean['rollout/tokens']:.0f} tokens (generating "
            f"{mean['perf/generate_seconds']:.2f}, training {mean['perf/train_seconds']:.2f}, "
            f"sync {mean['perf/sync_seconds']:.2f})\n"
            f"  responses: median {median(lengths):.0f} tokens, longest {max(lengths)}; "
            f"{sum(n > 1 for n in spans)} of {len(spans)} span several syncs, at most {max(spans)}\n"
            f"  each step generates {mean['rollout/generated_tokens']:.0f} tokens, "
            f"and prefills {mean['rollout/reprefill_tokens']:.0f} again"
        )
    print(f"asynchronous training is {seconds[0] / seconds[staleness]:.2f} times as fast, per token")


def parity(response: str) -> float:
    return len(response) % 2


def _long_tailed_job(folder: Path, steps: int, prompt_tokens: int) -> str:
    """Lengths are geometric, up to a limit."""
    sizes = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 512, "num_hidden_layers": 4}
    save_model(folder / "model", _CHARACTERS, (), None, initializer_range=0.002, **sizes)
    choose = random.Random(0).choices
    write_rows(
        folder / "train.jsonl",
        ({"prompt": "".join(choose(_CHARACTERS, k=prompt_tokens))} for _ in range(999)),
    )
    job = {
        "run": {"dir": "unused", "device": "cpu", "steps": steps},
        "model": {"path": str(folder / "model")},
        "data": {"train": str(folder / "train.jsonl")},
        "reward": {"function": f"{__file__}:parity"},
        "rollout": {"max_new_tokens": _LONGEST},
        "optimizer": {"lr": 1e-7},  # which leaves the lengths as they are
        "cluster": {"threads": 1},
        "monitor": {"dump_samples": True},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return str(folder / "job.yaml")


def _train(job: str, overrides: list[str]) -> tuple[list[Step], list[Any]]:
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
        samples = [sample for path in Path(folder).glob("samples/*.jsonl") for sample in _read(path)]
    for line, before, after in zip(lines, shown[:-1], shown[1:], strict=True):
        line["wall"] = after - before
    return lines, samples


def _train_trl(job: str, overrides: list[str], threads: int) -> list[Step]:
    with tempfile.NamedTemporaryFile() as out:
        command = [sys.executable, str(Path(__file__).with_name("bench_trl.py")), out.name, job, *overrides]
        settings = {"OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"TRL failed; docs/performance.md says how to install it.\n{done.stderr[-2000:]}")
        steps: list[Step] = json.load(out)
    return steps


def _read(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


if __name__ == "__main__":
    app()
