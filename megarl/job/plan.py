"""Working out where a job would go and whether it would fit. Every command that starts one asks here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from megarl.cluster.allocation import Allocation, allocate, with_nodes_counted
from megarl.config.schema import POLICY_POOL
from megarl.data.dataset import PromptDataset, held_out_prompts, training_prompts
from megarl.data.tokenizer import Tokenizer
from megarl.errors import ConfigError, MegarlError
from megarl.job.preflight import Job, check_job
from megarl.job.prompt_lengths import survey_prompts
from megarl.job.reward_trial import RewardTrial, trial_findings, try_reward
from megarl.job.teachers import teacher_architectures
from megarl.planning import fit
from megarl.planning.hardware import Hardware, stated_hardware
from megarl.planning.host import checkpoint_bytes, host_bytes
from megarl.planning.kv_cache import cache_count, cache_tokens
from megarl.planning.memory import RankMemory, learner_memory, server_weights, sync_bytes
from megarl.planning.phases import PhaseMemory, phase_memory, sleeping_learner
from megarl.planning.pipeline import idle_share
from megarl.planning.topology import crossing_warnings
from megarl.sampling.limits import longest_prompt
from megarl.sampling.tokenizer import load_tokenizer
from megarl.weights.source import resolve_model


@dataclass
class Plan:
    """What `megarl plan --json` prints. What could not be worked out, because of `errors`, is left empty."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    prompts: int = 0
    prompts_measured: int = 0
    prompts_too_long: int = 0  # among those measured
    example_prompt: str = ""
    steps_per_epoch: float = 0.0
    reward_trials: list[RewardTrial] = field(default_factory=list)
    learner_ranks: int = 0
    placement: Allocation | None = None
    learner_bytes: list[RankMemory] = field(default_factory=list)  # for each pipeline stage
    phase_bytes: dict[str, PhaseMemory] = field(default_factory=dict)  # on a GPU that the roles share
    server_weight_bytes: int = 0  # on each server rank
    teacher_weight_bytes: dict[str, int] = field(default_factory=dict)  # on each rank of a teacher's server
    sync_bytes: int = 0
    gpu_bytes: int = 0  # of the GPU that the plan is made for
    host_bytes: int = 0  # on the fullest node
    checkpoint_bytes: int = 0
    server_tokens: int = 0  # that one server's KV cache holds; 0 for servers started elsewhere
    mean_length: int = 0  # of a sequence, which the next two assume: a mean prompt and half a full response
    step_tokens: int = 0  # that one server generates and caches for a step
    pipeline_idle: float = 0.0  # the share of a step in which a pipeline stage waits


def make_plan(
    name: str, overrides: Sequence[str], *, inputs: bool = True, calls_reward: bool = False
) -> tuple[Plan, Job | None]:
    """Check and plan a job that has no machines yet, for `megarl plan` and `megarl slurm`.

    Without `inputs` the prompts and the user's code are not read, and what depends on them is left empty.
    """
    try:
        job = check_job(name, overrides, inputs=inputs)
    except ConfigError as error:
        return Plan(errors=error.problems), None
    job = replace(job, config=with_nodes_counted(job.config, job.ranks))
    placement, misplaced = None, []
    try:
        placement = allocate(job.config, job.ranks)
    except ConfigError as error:
        misplaced = error.problems
    plan = size_job(job, placement, stated_hardware(job.config, job.ranks))
    plan.errors = misplaced + plan.errors
    plan.warnings += job.warnings
    if inputs:
        try:
            _add_step(job, plan, _read_prompts(job, plan, calls_reward))
        except MegarlError as error:
            plan.errors.append(f"data.train: {error}")
    return plan, job


def size_job(job: Job, placement: Allocation | None, hardware: Hardware) -> Plan:
    """Plan a job's memory, with an error for each thing that does not fit `hardware`."""
    config, architecture, gpu = job.config, job.architecture, hardware.gpu
    servers, dtype = config.rollout.servers, config.model.dtype
    plan = Plan(
        learner_ranks=job.ranks,
        placement=placement,
        learner_bytes=learner_memory(config, architecture, job.ranks),
        server_weight_bytes=server_weights(servers, architecture, dtype),
        sync_bytes=sync_bytes(servers, architecture, dtype, config.sync.transport),
        gpu_bytes=gpu.bytes if gpu else 0,
        checkpoint_bytes=checkpoint_bytes(config, architecture),
    )
    if gpu and config.cluster.colocate:
        plan.phase_bytes = phase_memory(config, architecture, plan.learner_bytes, gpu.bytes)
        shortages = fit.phase_problems(plan.phase_bytes, gpu)
    else:
        shortages = fit.learner_problems(plan.learner_bytes, gpu) if gpu else []
    for name, teacher in teacher_architectures(config).items():
        plan.teacher_weight_bytes[name] = server_weights(config.own_servers[name], teacher, dtype)
        problems = fit.server_problems(config, teacher, gpu, config.own_servers[name]) if gpu else []
        shortages += [f"{name}: {each.replace('rollout.servers', 'teacher.servers')}" for each in problems]
    if POLICY_POOL in config.own_servers:
        each_cache = cache_tokens(
            servers, architecture, dtype, plan.gpu_bytes or None, sleeping_learner(config)
        )
        plan.server_tokens = cache_count(servers) * each_cache
        shortages += fit.server_problems(config, architecture, gpu, servers) if gpu else []
    if placement:
        plan.host_bytes = host_bytes(config, architecture, job.ranks, placement)
        if config.run.device == "cuda":
            plan.warnings += crossing_warnings(
                config.parallel, job.ranks, placement.ranks_per_node, config.slurm.gpus_per_node
            )
        shortages += fit.host_problems(config, plan.host_bytes, hardware.host) if hardware.host else []
    if config.cluster.check_memory:
        plan.errors += [
            f"{each}. This is an estimate: cluster.check_memory=false overrides it" for each in shortages
        ]
    else:
        plan.warnings += shortages
    return plan


def _read_prompts(job: Job, plan: Plan, calls_reward: bool) -> int:
    """Measure a sample of the prompts, and return the mean length of those that the run would use."""
    config = job.config
    prompts = training_prompts(config.data)
    plan.prompts, plan.steps_per_epoch = len(prompts), len(prompts) / config.rollout.prompts_per_step
    if config.agent.enabled:  # it makes its own messages
        return 0
    model = resolve_model(config.model.path, weights=False)
    tokenizer = load_tokenizer(config, job.architecture, model)
    room, limit = longest_prompt(config, job.architecture)
    survey = survey_prompts(prompts, tokenizer, room)
    plan.prompts_measured, plan.prompts_too_long = survey.measured, survey.too_long
    plan.example_prompt = survey.example
    plan.warnings += [f"data.train: {warning}" for warning in survey.warnings()]
    _read_held_out(job, plan, tokenizer)
    if calls_reward and not config.sft:
        _try_reward(job, plan, prompts, tokenizer)
    if problem := survey.problem(room, limit):
        raise MegarlError(problem)
    return sum(survey.lengths) // len(survey.lengths)


def _try_reward(job: Job, plan: Plan, prompts: PromptDataset, tokenizer: Tokenizer) -> None:
    try:
        plan.reward_trials = try_reward(job.config.reward, prompts, tokenizer)
    except MegarlError as error:
        plan.errors.append(str(error))
    errors, warnings = trial_findings(plan.reward_trials)
    plan.errors, plan.warnings = plan.errors + errors, plan.warnings + warnings


def _read_held_out(job: Job, plan: Plan, tokenizer: Tokenizer) -> None:
    """Measure a sample of each held-out set, and say what an evaluation would leave out."""
    for name, prompts in held_out_prompts(job.config.data).items():
        room, limit = longest_prompt(job.config.for_set(name), job.architecture, training=False)
        survey = survey_prompts(prompts, tokenizer, room)
        found = survey.warnings()
        if problem := survey.problem(room, limit):
            (plan.errors if job.config.eval.in_run else plan.warnings).append(
                f"data.eval ({name}): {problem}"
            )
        elif survey.too_long:
            share = f"{survey.too_long:,} of the {survey.measured:,} prompts measured"
            found.append(f"{share} are longer than the {room} tokens that {limit} leaves, and are left out")
        plan.warnings += [f"data.eval ({name}): {warning}" for warning in found]


def _add_step(job: Job, plan: Plan, prompt_length: int) -> None:
    """Add the figures that depend on how long a step's sequences are."""
    rollout = job.config.rollout
    response = math.ceil(rollout.max_new_tokens / 2)
    plan.mean_length = prompt_length + response
    group = prompt_length + rollout.group_size * response  # a group's prompt is cached once
    plan.step_tokens = rollout.prompts_per_step * group // rollout.servers.total
    plan.pipeline_idle = idle_share(job.config, job.architecture, job.ranks, plan.mean_length)
