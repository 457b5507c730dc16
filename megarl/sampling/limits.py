"""The longest prompts and sequences, and the use of routing replay, that a config implies for a model."""

import math

from megarl.config.monitor import EvalConfig
from megarl.config.rollout import RolloutConfig
from megarl.config.schema import Config
from megarl.inference.sglang_flags import server_settings
from megarl.models import Architecture
from megarl.models.parallel import sequence_multiple

# SGLang keeps this many tokens of the context for itself.
_CONTEXT_MARGIN = 2


def replays_routes(rollout: RolloutConfig, architecture: Architecture) -> bool:
    """Whether the run uses routing replay (R3): it is switched on, and the model has MoE layers."""
    return rollout.replay_routes and bool(architecture.moe_layers)


def longest_sequence(config: Config, architecture: Architecture, *, training: bool) -> tuple[int, str]:
    """The most tokens that a prompt and its response may have together, and what sets that limit."""
    capacity, context = config.learner.max_tokens_per_microbatch, architecture.max_positions
    positions = capacity - capacity % math.lcm(sequence_multiple(config.parallel), config.parallel.tp)
    limits = [(context - _CONTEXT_MARGIN, f"the model's context ({context})")]
    if training:
        # A sequence of n tokens takes n - 1 positions in a micro-batch: its last token is only a target.
        limits.append((positions + 1, f"learner.max_tokens_per_microbatch ({capacity})"))
    for flag, value in server_settings(config.rollout.servers.args).items():
        if flag in ("context_length", "max_total_tokens"):
            limits.append((value - _CONTEXT_MARGIN, f"rollout.servers.args.{flag} ({value})"))
    return min(limits)


def longest_prompt(config: Config, architecture: Architecture, *, training: bool = True) -> tuple[int, str]:
    """The most tokens that a prompt may have, and what sets that limit."""
    length, name = longest_sequence(config, architecture, training=training)
    response = config.rollout.max_new_tokens if training else held_out_tokens(config.eval, config.rollout)
    limits = [(length - (0 if config.sft and training else response), name)]
    if training and config.data.max_prompt_tokens:
        limits.append((config.data.max_prompt_tokens, "data.max_prompt_tokens"))
    return min(limits)


def held_out_tokens(evaluation: EvalConfig, rollout: RolloutConfig) -> int:
    """The most tokens that a response may have in an evaluation."""
    return evaluation.max_new_tokens or rollout.max_new_tokens
