"""Measures what prefix sharing saves, and what it costs, through the real packer and learner on a CPU.

Two learners with the same random weights, one with sharing and one without, take turns on the same sequences.
A step's time is its packing and its training. docs/performance.md has the method.
"""

import functools
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
import typer
from random_groups import random_group
from random_moe import save_random_moe

from megarl.cluster.peers import Peers
from megarl.config.schema import Config
from megarl.cpu.megatron import install
from megarl.models import read_architecture
from megarl.records import Group
from megarl.rollout.packing import GroupSizes, pack, plan_step
from megarl.weights.stored import load_weights


def main(
    groups: int = 16,
    size: int = 8,
    prompt: int = 300,
    response: int = 24,
    max_tokens: int = 2048,
    rounds: int = 2,
) -> None:
    """First `groups` groups of `size`, and then a quarter as many sequences that have nothing in common."""
    with tempfile.TemporaryDirectory() as scratch:
        model = save_random_moe(Path(scratch, "model"))
        install()
        from megatron.core import parallel_state

        from megarl.learner.learner import Learner

        dist.init_process_group("gloo", f"file://{scratch}/meeting", rank=0, world_size=1)
        architecture, learners = read_architecture(model), {}
        load = functools.partial(
            load_weights, model, architecture, ranks=Peers(cast(dist.ProcessGroup, dist.new_group()))
        )
        for share in (True, False):
            parallel_state.destroy_model_parallel()
            learners[share] = Learner(_config(model, share, max_tokens), architecture, load)

    def step(share: bool, batch: dict[int, Group]) -> tuple[float, float, int]:
        learner, start = learners[share], time.perf_counter()
        plans = plan_step([GroupSizes.of(group) for group in batch.values()], learner.layout)[0]
        packed = next(pack(batch, plans, learner.layout, architecture.top_k, 0))
        computed = learner.step(packed, 1)["train/computed_tokens"]
        return time.perf_counter() - start, computed, len(plans[0].microbatches)

    rng = np.random.default_rng(0)
    make = functools.partial(random_group, rng, architecture, prompt, response)
    for share in learners:  # warm up
        step(share, {0: make(2)})
    print(f"{torch.get_num_threads()} threads")
    for name, count, members, turns in (
        ("groups", groups, size, rounds),
        ("nothing shared", groups * size // 4, 1, 3 * rounds),
    ):
        seconds: dict[bool, list[float]] = {True: [], False: []}
        for turn in range(turns):
            batch = {number: make(members) for number in range(count)}
            for share in (True, False) if turn % 2 else (False, True):
                spent, computed, microbatches = step(share, batch)
                seconds[share].append(spent)
                if turn == 0:
                    print(f"  {share!s:5} {computed:.0f} tokens, {microbatches} micro-batches, {spent:.1f} s")
        ratios = [ours / plain for ours, plain in zip(seconds[True], seconds[False], strict=True)]
        print(f"{name}: {median(ratios):.3f} of the time ({min(ratios):.3f} to {max(ratios):.3f})")


def _config(model: Path, share: bool, max_tokens: int) -> Config:
    return Config.model_validate(
        {
            "run": {"dir": "unused", "device": "cpu"},
            "model": {"path": str(model)},
            "data": {"train": "unused"},
            "reward": {"function": "unused:unused"},
            "learner": {"share_prefixes": share, "max_tokens_per_microbatch": max_tokens},
        }
    )


if __name__ == "__main__":
    typer.run(main)
