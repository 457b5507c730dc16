"""Measure how much routing replay narrows the gap between learner and server, both in bfloat16.

    python tools/bench_replay.py [key=value ...]

It runs a random MoE twice, with replay and without; `model.path=...` takes another model. The learning
rate is 0, so the gap comes only from rounding and from the choice of experts. See docs/learner.md.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megarl.examples import example_folder

SHAPE = {"num_hidden_layers": 4, "num_experts": 32, "num_experts_per_tok": 4, "initializer_range": 0.1}
DEFAULTS = ("run.steps=2", "rollout.prompts_per_step=16", "rollout.max_new_tokens=24", "parallel.ep=1")
FIXED = (
    "model.dtype=bfloat16",
    "rollout.max_staleness=0",
    "optimizer.lr=0.0",
    "optimizer.min_lr=0.0",
    "data.eval=null",
)
# Each metric, and how its steps are joined.
METRICS: dict[str, Callable[[list[float]], float]] = {
    "train/logprob_gap_mean": statistics.fmean,
    "train/logprob_gap_max": max,
    "train/rollout_kl": statistics.fmean,
    "train/route_mismatch": statistics.fmean,
}


def make_model(folder: Path) -> None:
    """The quickstart's model, with more layers and experts, and weights large enough to matter."""
    shutil.copytree(example_folder("tiny") / "model", folder)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, **SHAPE)).save_pretrained(folder)


def measure(settings: list[str], run: Path, replay: bool) -> dict[str, float]:
    command = [str(Path(sys.executable).with_name("megarl")), "train", "tiny", *settings, *FIXED]
    command += [f"run.dir={run}", f"rollout.replay_routes={json.dumps(replay)}"]
    if code := subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(code)
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    if "train/route_mismatch" not in lines[-1]:
        sys.exit("the model has no router, so there is nothing to replay")
    return {key: join([line[key] for line in lines if key in line]) for key, join in METRICS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    overrides = parser.parse_args().overrides
    with tempfile.TemporaryDirectory() as scratch:
        make_model(model := Path(scratch, "model"))
        settings = [f"model.path={model}", *DEFAULTS, *overrides]
        on, off = (measure(settings, Path(scratch, str(replay)), replay) for replay in (True, False))
    mismatch = on.pop("train/route_mismatch")
    print("| Metric | Replay on | Replay off | Off / on |\n|---|---|---|---|")
    for key in on:
        print(f"| `{key}` | {on[key]:.2g} | {off[key]:.2g} | {off[key] / on[key]:.1f} |")
    print(f"\nThe learner would have chosen otherwise for {mismatch:.1%} of the server's routes.")


if __name__ == "__main__":
    main()
