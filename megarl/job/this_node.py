"""Checking a job against the machine on which it is about to run, for `megarl train` and each rank."""

import math

from megarl.cluster.allocation import Allocation, divide_gpus, room_problem
from megarl.cluster.gpus import local_gpus
from megarl.cluster.packages import model_packages, package_problems
from megarl.config.cluster import ClusterConfig
from megarl.config.rollout import ServersConfig
from megarl.errors import ConfigError
from megarl.job.plan import size_job
from megarl.job.preflight import Job
from megarl.planning.hardware import local_hardware


def check_machine(job: Job, local_ranks: int) -> list[str]:
    """Raise a `ConfigError` if this machine cannot run `local_ranks` of the job's ranks. Return warnings."""
    config = job.config
    gpus = local_gpus() if config.run.device == "cuda" else []
    placement = Allocation(math.ceil(job.ranks / local_ranks), local_ranks, config.cluster.server_nodes)
    plan = size_job(job, placement, local_hardware(config.run.device, config.cluster, gpus))
    problems = []
    if config.run.device == "cuda":
        problems = _gpu_count_problems(config.own_servers, config.cluster, placement, len(gpus))
    if config.cluster.colocate and (exclusive := [gpu.id for gpu in gpus if gpu.exclusive]):
        problems.append(
            f"cluster.colocate puts two processes on each GPU, but the compute mode of GPU {exclusive[0]} "
            "admits one; have it set with `nvidia-smi --compute-mode=DEFAULT`"
        )
    for package in model_packages(job.architecture, config.run.device):
        problems += package.problems(f"{job.architecture.family} on a GPU")
    if problems := problems + plan.errors + package_problems(config):
        raise ConfigError(problems)
    return plan.warnings


def _gpu_count_problems(
    servers: dict[str, ServersConfig], cluster: ClusterConfig, placement: Allocation, gpus: int
) -> list[str]:
    ranks = placement.ranks_per_node
    if gpus < ranks:
        return [f"the learner has {ranks} ranks, but this machine has {gpus} GPUs; see `megarl slurm`"]
    if placement.learner_nodes > 1 or placement.server_nodes or not servers or cluster.ray_address:
        return []  # the other machines' GPUs are counted once they have joined
    problem = room_problem(servers, [len(divide_gpus(range(gpus), ranks, colocate=cluster.colocate).servers)])
    advice = (
        "lower rollout.servers.count" if cluster.colocate else "see `megarl slurm`, or set cluster.colocate"
    )
    return [f"{problem}; {advice}"] if problem else []
