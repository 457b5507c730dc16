"""What can be wrong with the rollout side's settings, and with the user's code that it runs."""

from megarl.agents.checks import agent_problems
from megarl.algorithms.advantages import ADVANTAGES
from megarl.config.schema import Config
from megarl.importing import callable_problems
from megarl.models import Architecture
from megarl.monitor.trackers import tracker_problems
from megarl.prompts.files import PromptFile
from megarl.rewards.checks import reward_problems
from megarl.rollout.limits import flag_name, longest_prompt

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


def rollout_problems(config: Config, architecture: Architecture | None) -> list[str]:
    rollout, servers, problems = config.rollout, config.rollout.servers, []
    if rollout.top_p != 1 or rollout.top_k != -1:
        problems.append(
            "rollout.top_p must be 1 and rollout.top_k -1: the learner takes logprobs over the whole "
            "vocabulary, so truncated sampling would bias the gradient"
        )
    if rollout.group_size == 1 and config.algorithm.advantage in ADVANTAGES:
        problems.append("rollout.group_size must be above 1: an advantage compares a group's responses")
    if servers.tp % servers.ep:
        problems.append(f"rollout.servers.ep ({servers.ep}) must divide rollout.servers.tp ({servers.tp})")
    for flag in servers.args:
        if (name := flag_name(flag)) in _OWN_FLAGS:
            instead = f"; set {_OWN_FLAGS[name]} instead" if _OWN_FLAGS[name] else ""
            problems.append(f"rollout.servers.args.{flag} is megarl's to set{instead}")
    return problems + (_model_problems(config, architecture) if architecture else [])


def user_code_problems(config: Config, files: list[PromptFile]) -> list[str]:
    problems = reward_problems(config.reward, files) + tracker_problems(config.monitor)
    problems += agent_problems(config, files)
    for key, path in (("filter.function", config.filter.function), ("rollout.buffer", config.rollout.buffer)):
        problems += callable_problems(key, path) if path else []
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
