"""Measures a learner's step on one GPU, at a published model's widths, against transformers and the plan.

The weights are random, and the responses have one length, so that transformers pads nothing. Both recompute
their layers, and take turns on the same sequences. docs/performance.md has the method.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
import typer
from random_groups import random_group
from transformers import AutoConfig, AutoModelForCausalLM

from megarl.config.schema import Config
from megarl.learner.learner import Learner
from megarl.models import read_architecture
from megarl.models.boxes import Shard
from megarl.planning.memory import learner_memory
from megarl.records import Group
from megarl.rollout.packing import GroupSizes, pack, plan_step

_QWEN3 = {"vocab_size": 151936, "hidden_size": 2048, "head_dim": 128, "max_position_embeddings": 40960}
MODELS: dict[str, dict[str, Any]] = {
    # Qwen3-1.7B.
    "dense": _QWEN3
    | {"model_type": "qwen3", "num_hidden_layers": 28, "tie_word_embeddings": True}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "intermediate_size": 6144},
    # A quarter of Qwen3-30B-A3B's layers, with the 16 experts that one of its 8 expert-parallel ranks holds.
    "moe": _QWEN3
    | {"model_type": "qwen3_moe", "num_hidden_layers": 12, "norm_topk_prob": True}
    | {"num_attention_heads": 32, "num_key_value_heads": 4}
    | {"num_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
GIB = 1 << 30


def main(
    model: Literal["dense", "moe"] = "moe",
    backend: str = "torch",
    groups: int = 2,
    size: int = 8,
    prompt: int = 512,
    response: int = 3584,
    max_tokens: int = 16384,
    rounds: int = 3,
) -> None:
    """A step trains on `groups` groups of `size` sequences."""
    hf_config = AutoConfig.for_model(**MODELS[model])
    with tempfile.TemporaryDirectory() as folder:
        hf_config.save_pretrained(folder)
        architecture = read_architecture(Path(folder))
    config = Config.model_validate(
        {
            "run": {"dir": "unused", "device": "cuda"},
            "model": {"path": "unused", "dtype": "bfloat16"},
            "data": {"train": "unused"},
            "reward": {"function": "unused:unused"},
            "rollout": {"prompts_per_step": groups, "group_size": size, "max_new_tokens": response},
            "learner": {
                "backend": backend,
                "kernels": "triton",
                "max_tokens_per_microbatch": max_tokens,
                "recompute": True,
            },
        }
    )
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    learner, rng = Learner(config, architecture, _fill_randomly), np.random.default_rng(0)
    batch = [random_group(rng, architecture, prompt, response, size) for _ in range(groups)]

    def ours() -> dict[str, float]:
        plans = plan_step([GroupSizes.of(group) for group in batch], learner.layout)[0]
        return learner.step(
            next(pack(dict(enumerate(batch)), plans, learner.layout, architecture.top_k, 0)), 1
        )

    metrics = [ours() for _ in range(3)][-1]  # Adam's moments exist from the second step on
    [planned] = learner_memory(config, architecture, 1)
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}, {model}, backend {backend}")
    tflops, computed = metrics["perf/tflops_per_rank"], metrics["train/computed_tokens"]
    print(f"{tflops:.0f} TFLOP/s, {computed:,.0f} tokens computed")
    peak, reserved = metrics["perf/peak_memory_gib"], torch.cuda.max_memory_reserved() / GIB
    print(f"GiB: planned {planned.total / GIB:.2f}, peak {peak:.2f}, reserved {reserved:.2f}")

    theirs = _transformers_step(hf_config, batch, prompt)
    theirs()
    seconds = [(_seconds(ours), _seconds(theirs)) for _ in range(rounds)]
    for name, each in zip(("megarl", "transformers"), zip(*seconds, strict=True), strict=True):
        tokens = groups * size * (prompt + response)
        print(f"{name}: {median(each):.3f} s, {tokens / median(each):,.0f} tokens/s")
    ratios = [first / second for first, second in seconds]
    print(f"{median(ratios):.2f} of the time ({min(ratios):.2f} to {max(ratios):.2f})")
    dist.destroy_process_group()


def _fill_randomly(shards: list[Shard]) -> None:
    for box, view in shards:
        view.normal_(float("norm" in box.name), 0.02)


def _transformers_step(hf_config: Any, batch: list[Group], prompt: int) -> Callable[[], None]:
    """A policy gradient, two sequences at a time. Its AdamW has no float32 copies, which favours it."""
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(hf_config, dtype=torch.bfloat16).train()
    model.gradient_checkpointing_enable()
    adam = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    trajectories = [each for group in batch for each in group.trajectories]
    tokens = torch.tensor(np.stack([each.tokens for each in trajectories]), device="cuda").long()
    advantages = torch.tensor([each.advantage for each in trajectories], device="cuda")

    def step() -> None:
        for rows, advantage in zip(tokens.split(2), advantages.split(2), strict=True):
            targets = rows[:, prompt:]
            logits = model(rows[:, :-1], use_cache=False, logits_to_keep=targets.shape[1]).logits
            losses = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1).float(), targets.flatten(), reduction="none"
            )
            torch.autograd.backward((advantage[:, None] * losses.view_as(targets)).mean())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()

    return step


def _seconds(step: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    typer.run(main)
