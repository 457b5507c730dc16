"""Measures whole training steps on a CPU: asynchronous against synchronous.

Times are wall-clock times, so run it on an idle machine. docs/performance.md has the method.
"""

import json
import random
import tempfile
from pathlib import Path
from statistics import fmean, median

import typer
from timed_run import train

from megarl.examples import write_rows
from megarl.examples.models import save_model

_LONGEST = 144  # tokens: about eight times the median response
_CHARACTERS = "abcdefghijklmnopqrstuv"  # with <pad> and <eos>, a random model stops at 1 token in 24


def main(
    steps: int = 34,
    staleness: int = 4,
    prompt_tokens: int = 330,
    prompts: int = 2,
    group: int = 4,
    pause: str = "in_place",
) -> None:
    """A random MoE whose responses have a long tail. The learner and the server have a thread each."""
    with tempfile.TemporaryDirectory() as folder:
        job = _long_tailed_job(Path(folder), steps, prompt_tokens)
        shape = [f"rollout.prompts_per_step={prompts}", f"rollout.group_size={group}", f"sync.pause={pause}"]
        runs = {age: train(job, [*shape, f"rollout.max_staleness={age}"]) for age in (0, staleness)}
    seconds, means = {}, {}
    for age, (lines, samples) in runs.items():
        # At the end there is nothing left to generate, which would flatter the asynchronous run.
        steady = lines[staleness : steps - staleness - 1]
        mean = {key: fmean(line.get(key, 0) for line in steady) for key in steady[0]}
        means[age] = mean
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
    # The two runs' steps differ a little in size, so the synchronous phases are scaled to the other's tokens.
    scale = means[staleness]["rollout/tokens"] / means[0]["rollout/tokens"]
    longer = scale * max(means[0]["perf/generate_seconds"], means[0]["perf/train_seconds"])
    ratio = (means[staleness]["wall"] - means[staleness]["perf/sync_seconds"]) / longer
    print(f"less its sync, a step takes {ratio:.2f} times the longer synchronous phase")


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


if __name__ == "__main__":
    typer.run(main)
