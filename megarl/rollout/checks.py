"""What the rollout settings imply for a given model, and what can be wrong with them."""

import math

from megarl.agents.checks import agent_problems
from megarl.config.rollout import RolloutConfig
from megarl.config.schema import Config
from megarl.errors import MegarlError
from megarl.importing import import_object
from megarl.models import Architecture
from megarl.models.layout import sequence_multiple
from megarl.monitor.trackers import tracker_problems
from megarl.prompts.files import PromptFile
from megarl.rewards.checks import reward_problems

# SGLang keeps this much of the context for itself.
_CONTEXT_MARGIN = 2

# SGLang flags that megarl sets or relies on, and the config key to use instead, if there is one.
_OWN_FLAGS = {
    **dict.fromkeys(("tp", "tp_size", "tensor_parallel_size"), "rollout.servers.tp"),
    **dict.fromkeys(("ep", "ep_size", "expert_parallel_size"), "rollout.servers.ep"),
    **dict.fromkeys(("dp", "dp_size", "data_parallel_size"), "rollout.servers.count"),
    **dict.fromkeys(("model", "model_path"), "model.path"),
    "enable_return_routed_experts": "rollout.replay_routes",
    "device": "run.device",
    **dict.fromkeys(("host", "port", "api_key", "admin_api_key", "load_format", "quantization")),
}


def replays_routes(rollout: RolloutConfig, architecture: Architecture) -> bool:
    return rollout.replay_routes and bool(architecture.moe_layers)


def longest_sequence(config: Config, architecture: Architecture, *, training: bool) -> tuple[int, str]:
    """The most tokens that a prompt and its response may have together, and what sets that limit."""
    capacity, context = config.learner.max_tokens_per_microbatch, architecture.max_positions
    positions = capacity - capacity % math.lcm(sequence_multiple(config.parallel), config.parallel.tp)
    limits = [(context - _CONTEXT_MARGIN, f"the model's context ({context})")]
    if training:
        limits.append((positions + 1, f"learner.max_tokens_per_microbatch ({capacity})"))
    for flag, value in config.rollout.servers.args.items():
        if _flag_name(flag) in ("context_length", "max_total_tokens") and isinstance(value, int):
            limits.append((value - _CONTEXT_MARGIN, f"rollout.servers.args.{flag} ({value})"))
    return min(limits)


def longest_prompt(config: Config, architecture: Architecture, *, training: bool = True) -> tuple[int, str]:
    """The most tokens that a prompt may have, and what sets that limit."""
    length, name = longest_sequence(config, architecture, training=training)
    limits = [(length - (config.rollout.max_new_tokens if training else held_out_tokens(config)), name)]
    if training and config.data.max_prompt_tokens:
        limits.append((config.data.max_prompt_tokens, "data.max_prompt_tokens"))
    return min(limits)


def held_out_tokens(config: Config) -> int:
    return config.eval.max_new_tokens or config.rollout.max_new_tokens


def rollout_problems(config: Config, architecture: Architecture | None) -> list[str]:
    rollout, servers, problems = config.rollout, config.rollout.servers, []
    if rollout.top_p != 1 or rollout.top_k != -1:
        problems.append(
            "rollout.top_p must be 1 and rollout.top_k -1: the learner takes logprobs over the whole "
            "vocabulary, so truncated sampling would bias the gradient"
        )
    if servers.tp % servers.ep:
        problems.append(f"rollout.servers.ep ({servers.ep}) must divide rollout.servers.tp ({servers.tp})")
    for flag in servers.args:
        if (name := _flag_name(flag)) in _OWN_FLAGS:
            instead = f"; set {_OWN_FLAGS[name]} instead" if _OWN_FLAGS[name] else ""
            problems.append(f"rollout.servers.args.{flag} is megarl's to set{instead}")
    return problems + (_model_problems(config, architecture) if architecture else [])


def user_code_problems(config: Config, files: list[PromptFile]) -> list[str]:
    problems = reward_problems(config.reward, files) + tracker_problems(config.monitor)
    problems += agent_problems(config, files)
    for key, path in (("filter.function", config.filter.function), ("rollout.buffer", config.rollout.buffer)):
        try:
            if path is not None and not callable(import_object(path)):
                problems.append(f"{key}: {path} cannot be called")
        except MegarlError as error:
            problems.append(f"{key}: {error}")
    return problems


def _model_problems(config: Config, architecture: Architecture) -> list[str]:
    rollout, servers, problems = config.rollout, config.rollout.servers, []
    room, limit = longest_prompt(config, architecture)
    if room < 1 and not config.agent.enabled:  # an agent's reply is cut to what room there is
        problems.append(
            f"rollout.max_new_tokens ({rollout.max_new_tokens}) leaves no room for a prompt in {limit}"
        )
    room, limit = longest_prompt(config, architecture, training=False)
    if room < 1 and config.eval.max_new_tokens and not config.agent.enabled:
        problems.append(f"eval.max_new_tokens leaves no room for a prompt in {limit}")
    if servers.ep > 1 and (not architecture.moe_layers or architecture.num_experts % servers.ep):
        experts = architecture.num_experts if architecture.moe_layers else "no"
        problems.append(
            f"rollout.servers.ep ({servers.ep}) must divide the experts, and the model has {experts}"
        )
    if architecture.attention.heads % servers.tp:
        heads = f"the model's {architecture.attention.heads} attention heads"
        problems.append(f"rollout.servers.tp ({servers.tp}) must divide {heads}")
    return problems


def _flag_name(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")
