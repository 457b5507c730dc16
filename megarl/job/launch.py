"""Starting a run on one rank: the run folder, then Ray, then the rollout actors, and last the learner."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from megarl.cluster.ranks import Ranks
from megarl.cluster.ray_cluster import ray_cluster
from megarl.config.schema import POLICY_POOL, Config
from megarl.inference.server import ServerSpec
from megarl.job.preflight import Job
from megarl.job.resume import prepare_folder
from megarl.job.training import import_learner, obeys_stop, train
from megarl.monitor.monitor import Monitor
from megarl.processes.forkserver import ForkAddress
from megarl.processes.network import LOOPBACK
from megarl.rundir.checkpoints import CheckpointStore
from megarl.rundir.folder import RunFolder
from megarl.sampling.limits import replays_routes
from megarl.weights.source import resolve_model
from megarl.weights.sync.flags import server_flags


def run_job(
    job: Job,
    ranks: Ranks,
    folder: RunFolder,
    monitor: Monitor,
    cleanup: contextlib.ExitStack,
    fork_server: ForkAddress | None,
) -> None:
    """Run the job to its end. Every rank calls this. `cleanup` is left to stop the processes it starts."""
    config, store = job.config, CheckpointStore(folder.checkpoints, job.config.checkpoint.keep)
    monitor.say(_introduction(job, folder))
    for warning in job.warnings:
        monitor.warn(warning)
    with monitor.phase("load"):
        resume_point = ranks.run_on_rank0(lambda: prepare_folder(config, folder, store, monitor))
    if resume_point is None or obeys_stop(ranks, folder, monitor, resume_point.step):
        return
    spread = config.cluster.server_nodes or config.cluster.ray_address or ranks.size > ranks.local_size
    if ranks.host == LOOPBACK and spread:
        monitor.warn(
            f"this node listens on {LOOPBACK}. If the others are other machines, set GLOO_SOCKET_IFNAME"
        )
    with ray_cluster(config, ranks, folder, cleanup):
        with monitor.phase("servers"):  # they start while the learner loads
            controller = _start_rollouts(job, ranks, folder, resume_point.model, fork_server)
        try:
            train(job, ranks, folder, monitor, store, resume_point)
        finally:
            if controller and config.agent.sandbox.command:
                _end_episodes(controller, config.agent.sandbox.stage_timeout)


def _introduction(job: Job, folder: RunFolder) -> str:
    config, rollout = job.config, job.config.rollout
    sizes = {key: getattr(config.parallel, key) for key in ("tp", "pp", "cp", "ep")}
    layout = "".join(f", {key} {size}" for key, size in sizes.items() if size > 1)
    mode = f"staleness up to {rollout.max_staleness}" if rollout.max_staleness else "synchronous"
    mode = "supervised" if config.sft else mode + ", with a teacher" * bool(config.teacher.pools)
    mode += ", colocated" if config.cluster.colocate else ""
    replay = ", routes replayed" if replays_routes(rollout, job.architecture) else ""
    return (
        f"Training {config.model.path} ({job.architecture.family}, {config.model.dtype})\n"
        f"  {config.run.device} learner ranks: {job.ranks}{layout}; "
        f"SGLang servers: {rollout.servers.total if config.generates else 0}; {mode}{replay}\n"
        f"  logs: {folder.logs}"
    )


def _start_rollouts(
    job: Job, ranks: Ranks, folder: RunFolder, model: Path, fork_server: ForkAddress | None
) -> Any:
    """Start the actors from rank 0, which gets the controller's handle and must keep it: they end with it."""
    # Imported late: ray reads its settings on import.
    import ray

    from megarl.cluster.placement import cpu_threads, find_places
    from megarl.rollout.actors import start_actors

    config, controller = job.config, None
    learner_threads, server_threads = cpu_threads(config, ranks.local_size)
    set_learner_threads(config, learner_threads)
    nodes = ranks.all_gather(ray.get_runtime_context().get_node_id())[:: ranks.local_size]
    if ranks.is_rank0:
        places = find_places(config, nodes)
        spec = ServerSpec(
            model=model,
            device=config.run.device,
            dtype=config.model.dtype,
            servers=config.rollout.servers,
            logs=folder.logs,
            routes=replays_routes(config.rollout, job.architecture),
            sync_flags=server_flags(config.sync),
            colocated=config.cluster.colocate,
            threads=server_threads,
            fork_server=fork_server,
        )
        specs = {POLICY_POOL: spec}
        for name, teacher in config.teacher.pools.items():
            if not teacher.urls:
                weights = resolve_model(str(teacher.path), weights=True)
                specs[name] = replace(
                    spec,
                    model=weights,
                    servers=teacher.servers,
                    routes=False,
                    sync_flags=[],
                    loads_weights=True,
                )
        controller, await_controller = start_actors(config, job.architecture, specs, places)
    import_learner(config)  # while the actors' processes import
    if ranks.is_rank0:
        await_controller()
    ranks.barrier()
    return controller


def set_learner_threads(config: Config, threads: int) -> None:
    """Give a rank that computes on the host its share of the cores. Ranks start with one thread each."""
    if config.run.device == "cpu" or config.optimizer.offload:
        torch.set_num_threads(threads)


def _end_episodes(controller: Any, seconds: float) -> None:
    """Close the agents' sandboxes, as those on another machine would outlive the run.

    The result is never fetched, so that an error here cannot hide the one that ended the run.
    """
    from megarl.rollout.actors import close_controller

    close_controller(controller, seconds)
