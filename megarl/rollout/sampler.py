"""From a prompt to a scored group of responses."""

import asyncio
from collections.abc import Coroutine, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from megarl.config.schema import Config
from megarl.models import Architecture
from megarl.prompts.files import Prompt
from megarl.prompts.tokens import Tokenizer
from megarl.records import Group, Trajectory
from megarl.rewards.function import RewardFunction
from megarl.rollout.checks import longest_prompt, replays_routes
from megarl.rollout.client import Client
from megarl.rollout.generation import Generation, RouteFormat, Sampling
from megarl.rollout.pool import Lane


class TooLong(Exception):
    """The prompt leaves no room for a whole response."""


class Sampler:
    def __init__(self, config: Config, architecture: Architecture, model: Path, client: Client) -> None:
        self._client = client
        self._tokenizer = Tokenizer(model, architecture.vocab_size)
        self._reward = RewardFunction(config.reward, config.data.label_key)
        self._longest, self._limited_by = longest_prompt(config, architecture)
        a = architecture
        routes = RouteFormat(a.num_layers, a.moe_layers, a.num_experts, a.top_k)
        self.training = Sampling(
            config.rollout.max_new_tokens,
            config.rollout.temperature,
            frozenset(self._tokenizer.stop_ids),
            routes if replays_routes(config.rollout, architecture) else None,
        )
        self.greedy = replace(self.training, temperature=0.0, routes=None)

    def begin(self, prompt: Prompt, seeds: Iterable[int]) -> list[Generation]:
        ids = self._tokenizer.encode(prompt)
        if len(ids) > self._longest:
            room = f"{self._limited_by} leaves {self._longest} beside rollout.max_new_tokens"
            raise TooLong(f"prompt {prompt.id!r} has {len(ids)} tokens, and {room}")
        return [Generation(ids, seed) for seed in seeds]

    async def finish(
        self, prompt: Prompt, epoch: int, generations: list[Generation], sampling: Sampling, lane: Lane
    ) -> Group:
        async def sample(generation: Generation) -> Trajectory:
            await self._client.complete(generation, sampling, lane)
            text = self._tokenizer.decode(generation.tokens)
            return generation.trajectory(text, await self._reward(prompt, text, not generation.stopped))

        trajectories = await together(map(sample, generations))
        return Group(prompt.id, epoch, self._tokenizer.decode(generations[0].prompt), trajectories)


async def together[T](calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first error also ends the other calls."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call) for call in calls]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
