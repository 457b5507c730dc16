"""Measures a CPU server's generation against transformers' `generate`, with the same weights and threads.

Times are wall-clock times, so run it on an idle machine. docs/performance.md has the method.
"""

import asyncio
import os
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
import typer
from random_moe import RANDOM_MOE, route_format, server
from transformers import AutoModelForCausalLM, GenerationConfig, Qwen3MoeConfig

from megarl.config.rollout import RolloutConfig
from megarl.inference.balancer import ServerAffinity, Session
from megarl.inference.client import InferenceClient
from megarl.inference.generation import Generation, SamplingParams
from megarl.records import Endpoint


def main(
    model: str | None = None,
    groups: int = 8,
    group_size: int = 8,
    prompt_tokens: int = 48,
    new_tokens: int = 64,
    rounds: int = 3,
    dtype: str = "float32",
    threads: int = len(os.sched_getaffinity(0)),
) -> None:
    """`model` is a folder or a name on the hub. By default it is a random MoE of 50 million weights."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    if model is None:
        peer = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**RANDOM_MOE), dtype=dtype).eval()
    else:
        peer = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    # Both sample from the whole vocabulary, and with no end-of-text token all responses have one length.
    peer.config.eos_token_id, peer.generation_config = None, GenerationConfig(do_sample=True, top_k=0)
    seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        peer.save_pretrained(folder := Path(scratch, "model"))
        routes = route_format(folder)
        with server(folder, dtype, threads) as endpoint:
            for tokens in [2] + [new_tokens] * rounds:  # the first round warms both up
                # Each round has new prompts, so that none is in the server's cache.
                prompts = torch.randint(peer.config.vocab_size, (groups, prompt_tokens))
                sampling = SamplingParams(tokens, 1.0, frozenset(), routes)
                ours = asyncio.run(_time_megarl(endpoint, prompts.tolist(), group_size, sampling))
                seconds.append((ours, _time_transformers(peer, prompts, group_size, tokens)))
    del seconds[0]
    total, ratios = groups * group_size * new_tokens, [theirs / ours for ours, theirs in seconds]
    print(f"{peer.num_parameters() / 1e6:.0f} million weights, {dtype}, {threads} threads, {total} tokens")
    for name, column in zip(("megarl", "transformers"), zip(*seconds, strict=True), strict=True):
        print(f"{name:14}{total / median(column):8.1f} tokens a second")
    print(f"{'ratio':14}{median(ratios):8.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


async def _time_megarl(
    endpoint: Endpoint, prompts: list[list[int]], group_size: int, sampling: SamplingParams
) -> float:
    client = InferenceClient(RolloutConfig())
    client.balancer.set_servers([endpoint])
    client.balancer.resume(0)
    requests = [
        (Generation(prompt, seed=group * group_size + i), affinity)
        for group, (prompt, affinity) in enumerate(
            (prompt, ServerAffinity(responses=group_size)) for prompt in prompts
        )
        for i in range(group_size)
    ]
    start = time.perf_counter()
    await asyncio.gather(*(client.complete(each, sampling, Session(affinity)) for each, affinity in requests))
    seconds = time.perf_counter() - start
    await client.close()
    assert {len(each.logprobs) for each, _ in requests} == {sampling.max_new_tokens}
    return seconds


def _time_transformers(model: Any, prompts: torch.Tensor, group_size: int, tokens: int) -> float:
    start = time.perf_counter()
    mask = torch.ones_like(prompts)
    out = model.generate(prompts, attention_mask=mask, num_return_sequences=group_size, max_new_tokens=tokens)
    assert out.shape == (len(prompts) * group_size, prompts.shape[1] + tokens)
    return time.perf_counter() - start


if __name__ == "__main__":
    typer.run(main)
