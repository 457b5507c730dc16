"""Measure how much routing replay narrows the gap between learner and server, both in bfloat16.

    python tools/bench_replay.py CONFIG [key=value ...]

It runs the config twice, with replay and without. The learning rate is 0 and the seed the same, so what
is left of the gap comes from rounding and from the choice of experts. See docs/learner.md.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

FIXED = (
    "model.dtype=bfloat16",
    "rollout.max_staleness=0",
    "optimizer.lr=0.0",
    "data.eval=null",
)
# Each metric, and how its steps are joined.
METRICS: dict[str, Callable[[list[float]], float]] = {
    "train/logprob_gap_mean": statistics.fmean,
    "train/logprob_gap_max": max,
    "train/rollout_kl": statistics.fmean,
    "train/route_mismatch": statistics.fmean,
}


def measure(config: str, overrides: list[str], replay: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        settings = [
            *overrides,
            *FIXED,
            f"run.dir={folder}/run",
            f"rollout.replay_routes={str(replay).lower()}",
        ]
        megarl = Path(sys.executable).with_name("megarl")
        if code := subprocess.run([megarl, "train", config, *settings], stdout=sys.stderr).returncode:
            sys.exit(code)
        lines = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]
    if "train/route_mismatch" not in lines[-1]:
        sys.exit("the model has no router, so there is nothing to replay")
    return {key: join([line[key] for line in lines if key in line]) for key, join in METRICS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    on, off = (measure(arguments.config, arguments.overrides, replay) for replay in (True, False))
    mismatch = on.pop("train/route_mismatch")
    print("| Metric | Replay on | Replay off | Off / on |\n|---|---|---|---|")
    for key in on:
        print(f"| `{key}` | {on[key]:.2g} | {off[key]:.2g} | {off[key] / on[key]:.2f} |")
    print(f"\nThe learner would have chosen otherwise for {mismatch:.1%} of the server's routes.")


if __name__ == "__main__":
    main()
