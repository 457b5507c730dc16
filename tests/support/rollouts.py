"""Rollout functions and a loss, as users would write them."""

import asyncio

import torch

from tests.support.rewards import noisy_reward


async def with_a_tool(episode, row):
    first = await episode.generate(max_new_tokens=4, stop=["1", "2"])
    episode.append(episode.tokenizer.encode(f"={len(first.tokens)}=", add_special_tokens=False))
    second = await episode.generate(max_new_tokens=3)
    first.values["turn"], second.values["turn"] = 0, 1
    return noisy_reward(first.text + second.text, row["label"])


async def troubled(episode, row):
    await episode.generate()
    if row["label"] == "1":
        raise KeyError("no such tool")
    if row["label"] == "2":
        await asyncio.sleep(1000)


def ppo_by_turn(tokens, algorithm):
    ratio = (tokens.logprob - tokens.proximal).exp()
    loss = -torch.minimum(ratio * tokens.advantage, ratio.clamp(0.8, 1.2) * tokens.advantage)
    return loss, torch.zeros_like(loss, dtype=torch.bool), {"turn": tokens.values["turn"]}
