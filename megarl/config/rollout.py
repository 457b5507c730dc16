"""The config sections that describe prompts, generation and rewards."""

from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.section import Section


class DataConfig(Section):
    train: str
    """A JSONL file of training prompts."""
    eval: str | None = None
    """A JSONL file of held-out prompts."""
    prompt_key: str = "prompt"
    """The column that holds a string or a list of chat messages."""
    label_key: str = "label"
    """The column that a reward function receives as `label`."""


class RewardConfig(Section):
    function: str
    """`pkg.module:fn` or `file.py:fn`."""


class ServersConfig(Section):
    count: PositiveInt = 1
    """The number of SGLang servers that megarl starts."""
    tp: PositiveInt = 1
    """Ranks in each server."""
    ep: PositiveInt = 1
    """Expert parallelism among those ranks."""
    args: dict[str, Any] = {}
    """Further SGLang flags, as `{mem_fraction_static: 0.8}`."""
    start_timeout: PositiveFloat = 1800.0
    """Seconds that a server may take to start."""


class RolloutConfig(Section):
    prompts_per_step: PositiveInt = 32
    """Groups in each step's batch."""
    group_size: PositiveInt = 8
    """Responses sampled for each prompt."""
    max_new_tokens: PositiveInt = 1024
    """The longest response."""
    temperature: PositiveFloat = 1.0
    """Of the sampler, and so of the learner's logprobs and entropy."""
    max_staleness: NonNegativeInt = 1
    """The greatest age of a trained token, in steps. 0 is synchronous training."""
    replay_routes: bool = True
    """Make the learner use the experts that the server chose. It has no effect on a dense model."""
    workers: PositiveInt = 1
    """Processes that send requests, score responses and pack batches."""
    servers: ServersConfig = ServersConfig()
