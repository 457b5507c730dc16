"""What can be wrong with the settings of rollouts and servers, found before anything starts."""

import json
from collections.abc import Iterator

from megarl.algorithms.advantages import ADVANTAGES
from megarl.algorithms.losses import LOSSES
from megarl.config.rollout import LARGEST_TOP_K, ServersConfig
from megarl.config.schema import Config
from megarl.config.server_flags import flag_name, server_flag_problems
from megarl.inference.sglang_flags import find_flag, given_flags, parse_flag, server_ranks, server_settings
from megarl.models import Architecture
from megarl.models.blocks.block import FP8_BLOCK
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
    "quantization": "rollout.servers.quantization",
    **dict.fromkeys(("host", "port", "api_key", "admin_api_key", "load_format")),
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
    rollout, servers, problems = config.rollout, config.rollout.servers, list(_sampling_problems(config))
    if servers.tp % servers.ep:
        problems.append(f"rollout.servers.ep ({servers.ep}) must divide rollout.servers.tp ({servers.tp})")
    replay = architecture is not None and replays_routes(rollout, architecture)
    problems += [f"rollout.servers.args.{problem}" for problem in _flag_problems(config, replay)]
    return problems + (_model_problems(config, architecture) if architecture else [])


def _sampling_problems(config: Config) -> Iterator[str]:
    """Check how the kinds of rollout and of training go together."""
    rollout, algorithm, teachers = config.rollout, config.algorithm, config.teacher.pools
    most = server_settings(rollout.servers.args).get("sampling_mask_max_tokens", LARGEST_TOP_K)
    if rollout.kept_tokens > most:
        yield f"rollout.top_k must be at most {most}, the servers' sampling_mask_max_tokens"
    if rollout.kept_tokens == 1:
        yield "rollout.top_k: 1 is greedy, so every logprob is 0 and there is no gradient"
    compares = config.has_reward and algorithm.advantage in ADVANTAGES.keys() - {"none"}
    if rollout.group_size == 1 and compares:
        yield "rollout.group_size must be above 1: an advantage compares a group's responses"
    given = {"agent": config.agent.enabled, "rollout.function": rollout.function, "teacher": teachers}
    if config.sft:
        yield from (
            f"algorithm.loss: sft samples nothing, so it cannot have {key}" for key in given if given[key]
        )
    if config.agent.enabled:
        if rollout.function:
            yield "rollout.function and agent are two kinds of rollout; choose one"
        if rollout.stop:
            yield "rollout.stop does not apply to an agent, which sends stop strings with its requests"
    if algorithm.distill_coef and not teachers:
        yield "algorithm.distill_coef needs teacher.path or teacher.urls"
    if teachers and not config.has_reward:
        if not algorithm.distill_coef and algorithm.loss in LOSSES:
            yield "with a teacher and no reward, algorithm.distill_coef must be above 0, or nothing is learnt"
        if config.data.eval is not None:
            yield "data.eval needs a reward.function; with algorithm.advantage: none it is not trained on"
        if config.filter.equal_rewards:
            yield "filter.equal_rewards would drop every group, as there is no reward"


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


def _model_problems(config: Config, architecture: Architecture) -> list[str]:
    """Check the lengths and the servers' parallel sizes against the model."""
    rollout, problems = config.rollout, []
    room, limit = longest_prompt(config, architecture)
    # An agent's reply is cut to what room there is.
    if room < 1 and not config.agent.enabled and not config.sft:
        problems.append(
            f"rollout.max_new_tokens ({rollout.max_new_tokens}) leaves no room for a prompt in {limit}"
        )
    room, limit = longest_prompt(config, architecture, training=False)
    if room < 1 and config.eval.max_new_tokens and not config.agent.enabled:
        problems.append(f"eval.max_new_tokens leaves no room for a prompt in {limit}")
    problems += block_problems(rollout.servers, architecture)
    if rollout.servers.quantization and not problems:
        problems += [f"rollout.servers.quantization: {each}" for each in _fp8_problems(config, architecture)]
    return list(dict.fromkeys(problems))


def _fp8_problems(config: Config, architecture: Architecture) -> Iterator[str]:
    if config.sync.transport != "sharded":
        yield f"sync.transport: {config.sync.transport} cannot carry FP8; use sharded"
    if config.rollout.servers.urls:
        yield "megarl must start the servers itself, to tell them what is quantised; leave out urls"
    if architecture.hidden_size % FP8_BLOCK:
        yield f"the model's width, {architecture.hidden_size}, is no multiple of {FP8_BLOCK}; set it to null"
    for block in architecture.distinct_blocks:
        yield from block.fp8_problems(server_ranks(config.rollout.servers))


def block_problems(servers: ServersConfig, architecture: Architecture) -> Iterator[str]:
    """Check the servers' settings against what the family and each of its blocks allow."""
    flags = server_settings(servers.args)
    settings = flags | {"tp_size": servers.tp, "ep_size": servers.ep, "quantization": servers.quantization}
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
