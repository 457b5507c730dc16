"""What can be wrong with the settings of rollouts and servers, found before anything starts."""

import json
from collections.abc import Iterator

from megarl.algorithms.advantages import ADVANTAGES
from megarl.config.rollout import ServersConfig
from megarl.config.schema import Config
from megarl.config.server_flags import flag_name, server_flag_problems
from megarl.inference.sglang_flags import find_flag, given_flags, parse_flag, server_settings
from megarl.models import Architecture
from megarl.models.blocks.sizes import ServerRanks
from megarl.sampling.limits import longest_prompt, replays_routes
from megarl.weights.sync.flags import LOADER

# Fields of SGLang's that megarl sets or relies on, and the config key to use instead, if there is one.
_OWN_FIELDS = {
    "tp_size": "rollout.servers.tp",
    "ep_size": "rollout.servers.ep",
    "dp_size": "rollout.servers.count",
    "model_path": "model.path",
    "enable_return_routed_experts": "rollout.replay_routes",
    "device": "run.device",
    **dict.fromkeys(("host", "port", "api_key", "admin_api_key", "load_format", "quantization")),
}
# Fields with which no server of megarl's starts or takes a sync, unless they keep these values.
_FIXED_FIELDS = {
    "pp_size": 1,
    "node_rank": 0,
    "base_gpu_id": 0,
    "gpu_id_step": 1,
    "disaggregation_mode": "null",
}
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def rollout_problems(config: Config, architecture: Architecture | None) -> list[str]:
    """List the problems. `architecture` is None if the model could not be read, which skips its checks."""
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
    replay = architecture is not None and replays_routes(rollout, architecture)
    problems += [f"rollout.servers.args.{problem}" for problem in _flag_problems(config, replay)]
    return problems + (_model_problems(config, architecture) if architecture else [])


def _flag_problems(config: Config, replay: bool) -> Iterator[str]:
    """Check the user's SGLang flags. Each problem begins with its key in `rollout.servers.args`."""
    servers, given = config.rollout.servers, given_flags(config.rollout.servers.args)
    for spelling, value in servers.args.items():
        try:
            # argparse would take `tp` for the start of several flags, but it is clear what is meant.
            field = {"tp": "tp_size", "dp": "dp_size"}.get(flag_name(spelling)) or find_flag(spelling).sets
            if field in _OWN_FIELDS:
                instead = f"; set {_OWN_FIELDS[field]} instead" if _OWN_FIELDS[field] else ""
                yield f"{spelling} is megarl's to set{instead}"
            elif spelling in given:
                parse_flag(spelling, value)
        except ValueError as error:
            if spelling in given:
                yield f"{spelling} {error}"
    settings = server_settings(servers.args)
    yield from server_flag_problems(settings, config.sync.transport, replay=replay)
    for field, value in (_FIXED_FIELDS | {"nnodes": servers.nodes}).items():
        if settings.get(field, value) != value:
            yield f"{field} must be {value}: rollout.servers.count, tp and nodes place the servers"
    if config.sync.transport == "sharded" and LOADER not in settings.get("custom_weight_loader", [LOADER]):
        yield f"custom_weight_loader must also list {LOADER}, which sync.transport: sharded needs"
    if not 0 < settings.get("mem_fraction_static", 1) <= 1:
        yield "mem_fraction_static must be above 0 and at most 1"
    if settings.get("max_running_requests", 1) < 1:
        yield "max_running_requests must be at least 1"
    served = settings.get("dtype", "auto")
    if _DTYPE_ALIASES.get(served, served) not in ("auto", "float32", config.model.dtype):
        yield f"dtype: {served} cannot hold the learner's {config.model.dtype} weights; set model.dtype"
    if (groups := settings.get("attn_dp_size", 1)) < 1 or servers.tp % groups:
        yield f"attn_dp_size ({groups}) must divide rollout.servers.tp ({servers.tp})"
    elif groups > 1 and config.run.device == "cpu":
        yield "attn_dp_size above 1 needs run.device: cuda"


def _model_problems(config: Config, architecture: Architecture) -> list[str]:
    """Check the lengths and the servers' parallel sizes against the model."""
    rollout, problems = config.rollout, []
    room, limit = longest_prompt(config, architecture)
    if room < 1 and not config.agent.enabled:  # an agent's reply is cut to what room there is
        problems.append(
            f"rollout.max_new_tokens ({rollout.max_new_tokens}) leaves no room for a prompt in {limit}"
        )
    room, limit = longest_prompt(config, architecture, training=False)
    if room < 1 and config.eval.max_new_tokens and not config.agent.enabled:
        problems.append(f"eval.max_new_tokens leaves no room for a prompt in {limit}")
    return problems + list(dict.fromkeys(_server_problems(rollout.servers, architecture)))


def _server_problems(servers: ServersConfig, architecture: Architecture) -> Iterator[str]:
    """Check the servers' settings against what the family and each of its blocks allow."""
    flags = server_settings(servers.args)
    settings = flags | {"tp_size": servers.tp, "ep_size": servers.ep}
    for field, (value, why) in architecture.serving.requires.items():
        if settings.get(field, value) != value:
            key = _OWN_FIELDS.get(field) or f"rollout.servers.args.{field}"
            yield f"{key} must be {json.dumps(value)} for {architecture.family}: {why}"
    if servers.ep > 1 and not architecture.moe_layers:
        yield f"rollout.servers.ep ({servers.ep}) must divide the experts, and the model has no experts"
    groups = flags.get("attn_dp_size", 1)
    if groups >= 1 and servers.tp % groups == 0:  # or it is reported with the flags
        for block in architecture.distinct_blocks:
            yield from block.server_problems(ServerRanks(servers.tp, servers.ep, flags))
