"""Checking a config, and working out where a run would go and whether it would fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import psutil

from megarl.cluster.allocation import Allocation, allocate, with_nodes_counted
from megarl.config.schema import Config
from megarl.errors import ConfigError, MegarlError
from megarl.planning.memory import RankMemory, learner_memory, server_weights, sync_bytes
from megarl.preflight import Job, check_job
from megarl.prompts.mixture import training_prompts
from megarl.prompts.tokens import Tokenizer
from megarl.rollout.limits import longest_prompt
from megarl.weights.source import resolve_model

GIB = 1 << 30
_SAMPLED_PROMPTS = 2000
_SERVER_WEIGHT_SHARE = 0.9  # of a GPU: the rest is the least that a cache and activations need


@dataclass
class Plan:
    """What could not be worked out, because of `errors`, is left empty."""

    errors: list[str] = field(default_factory=list)
    prompts: int = 0
    prompts_measured: int = 0
    prompts_too_long: int = 0  # among those
    example_prompt: str = ""
    learner_ranks: int = 0
    placement: Allocation | None = None
    learner_bytes: list[RankMemory] = field(default_factory=list)  # for each pipeline stage
    server_weight_bytes: int = 0  # on each rank
    sync_bytes: int = 0


def make_plan(name: str, overrides: Sequence[str]) -> tuple[Plan, Job | None]:
    try:
        job = check_job(name, overrides)
    except ConfigError as error:
        return Plan(errors=error.problems), None
    job = replace(job, config=with_nodes_counted(job.config, job.ranks))
    config, architecture = job.config, job.architecture
    plan = Plan(
        learner_ranks=job.ranks,
        learner_bytes=learner_memory(config, architecture, job.ranks),
        server_weight_bytes=server_weights(config, architecture),
        sync_bytes=sync_bytes(config, architecture),
    )
    try:
        plan.placement = allocate(config, job.ranks)
    except ConfigError as error:
        plan.errors += error.problems
    plan.errors += _gpu_problems(config, plan) if config.run.device == "cuda" else _cpu_problems(config, plan)
    try:
        _read_prompts(job, plan)
    except MegarlError as error:
        plan.errors.append(f"data.train: {error}")
    return plan, job


def _read_prompts(job: Job, plan: Plan) -> None:
    config = job.config
    prompts = training_prompts(config.data)
    plan.prompts = len(prompts)
    if config.agent.enabled:  # it makes its own messages
        return
    model = resolve_model(config.model.path, weights=False)
    tokenizer = Tokenizer(model, job.architecture.vocab_size, config.data)
    rows = range(0, len(prompts), -(-len(prompts) // _SAMPLED_PROMPTS))
    room, limit = longest_prompt(config, job.architecture)
    plan.prompts_measured = len(rows)
    plan.prompts_too_long = sum(len(tokenizer.encode(prompts[row])) > room for row in rows)
    plan.example_prompt = tokenizer.templated(prompts[0])
    if plan.prompts_too_long == len(rows):
        raise MegarlError(f"every prompt measured is longer than the {room} tokens that {limit} leaves")


def _gpu_problems(config: Config, plan: Plan) -> list[str]:
    problems, size = [], config.cluster.gpu_memory_gib
    gpu = f"a GPU has {size:g} (cluster.gpu_memory_gib)"
    if (most := max(stage.total for stage in plan.learner_bytes) / GIB) > size:
        problems.append(
            f"the layout cannot fit: a learner rank needs {most:.1f} GiB, and {gpu}. Raise parallel.pp, "
            "parallel.ep, parallel.tp or cluster.learner_ranks, or set learner.recompute"
        )
    if (
        weights := plan.server_weight_bytes / GIB
    ) > _SERVER_WEIGHT_SHARE * size and not config.rollout.servers.urls:
        problems.append(
            f"the servers cannot fit: a rank's weights alone are {weights:.1f} GiB, and {gpu}. "
            "Raise rollout.servers.tp"
        )
    return problems


def _cpu_problems(config: Config, plan: Plan) -> list[str]:
    servers = config.rollout.servers
    needed = sum(stage.total for stage in plan.learner_bytes) * plan.learner_ranks / config.parallel.pp
    needed += 0 if servers.urls else plan.server_weight_bytes * servers.tp * servers.count
    if needed <= (memory := psutil.virtual_memory().total * config.slurm.nodes):
        return []
    return [
        f"the layout cannot fit: the run needs {needed / GIB:.1f} GiB of memory, and has {memory / GIB:.1f}"
    ]
