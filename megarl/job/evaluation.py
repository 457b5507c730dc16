"""Evaluating a model's folder or a checkpoint on this machine, with servers of its own and no Ray."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from megarl.agents.sandbox.budget import CreateBudget
from megarl.config.schema import Config
from megarl.data.dataset import PromptDataset
from megarl.errors import MegarlError
from megarl.inference.client import InferenceClient
from megarl.inference.server import ServerProcess, ServerSpec
from megarl.models import Architecture
from megarl.processes.network import LOOPBACK, gloo_settings
from megarl.records import Endpoint
from megarl.rollout.worker import start_sampler
from megarl.sampling.responses import EvalGroup


def try_model(
    config: Config,
    architecture: Architecture,
    model: Path,
    sets: Mapping[str, PromptDataset],
    out: Path,
    step: int,
) -> dict[str, list[EvalGroup]]:
    """Start servers, give them the model's weights, and return the scored responses to each held-out set.

    `out` takes the servers' logs, and for a while a copy of the weights. `step` is their policy version.
    """
    with contextlib.ExitStack() as cleanup:
        threads = cleanup.enter_context(ThreadPoolExecutor(config.rollout.servers.count))
        servers = _servers(config, model, out)
        for server in servers:
            cleanup.callback(server.stop)
        endpoints = list(threads.map(ServerProcess.start, servers))
        _send_weights(config, architecture, model, endpoints, out, step)
        return asyncio.run(_sample(config, architecture, model, sets, endpoints, step))


def _servers(config: Config, model: Path, logs: Path) -> list[ServerProcess]:
    """Describe the servers, each with its own GPUs or share of the cores. None is started yet."""
    shared, on_gpus = config.rollout.servers, config.run.device == "cuda"
    if on_gpus:
        import torch

        if (found := torch.cuda.device_count()) < shared.count * shared.tp:
            needed = f"rollout.servers.count x tp = {shared.count} x {shared.tp} GPUs"
            raise MegarlError(f"`megarl eval` needs {needed} on this machine, which has {found}")
    threads = config.cluster.threads or max(1, len(os.sched_getaffinity(0)) // (shared.count * shared.tp))
    servers = []
    for number in range(shared.count):
        place = {"base_gpu_id": number * shared.tp} if on_gpus else {}
        own = shared.model_copy(update={"args": place | shared.args, "quantization": None})
        spec = ServerSpec(model, config.run.device, config.model.dtype, own, logs, False, threads=threads)
        servers.append(ServerProcess(f"server-{number}", spec))
    return servers


def _send_weights(
    config: Config, architecture: Architecture, model: Path, servers: list[Endpoint], out: Path, step: int
) -> None:
    """Load the model on the host and send it to the servers, as a learner of one rank would.

    This is training's verified sync, over the disk transport, which needs no GPU on the sending side.
    """
    import torch
    import torch.distributed as dist

    from megarl.models.boxes import Box, Shard
    from megarl.weights.stored import load_weights
    from megarl.weights.sync.weight_sync import WeightSync

    dtypes = {name: architecture.own_dtypes.get(name, config.model.dtype) for name in architecture.hf_shapes}
    shards = [
        Shard(Box.whole(name, shape), torch.empty(shape, dtype=getattr(torch, dtypes[name])))
        for name, shape in architecture.hf_shapes.items()
    ]
    load_weights(model, architecture, shards)
    os.environ.update(gloo_settings(LOOPBACK))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    sync = config.sync.model_copy(update={"transport": "disk", "delta": False, "link": None})
    scratch = out / "sync"  # the same each time, so that what a killed evaluation left is removed
    try:
        group: Any = dist.new_group(backend="gloo")
        weight_sync = WeightSync(
            sync, architecture, lambda: shards, group, host=LOOPBACK, source=model, scratch=scratch
        )
        failed = weight_sync.sync_weights(step, servers).failed
    finally:
        dist.destroy_process_group()
        shutil.rmtree(scratch, ignore_errors=True)
    for name, cause in failed.items():
        raise MegarlError(f"{name} did not take the weights: {cause}\nSee {out / name}.log")


async def _sample(
    config: Config,
    architecture: Architecture,
    model: Path,
    sets: Mapping[str, PromptDataset],
    servers: list[Endpoint],
    step: int,
) -> dict[str, list[EvalGroup]]:
    """Generate and score every set, with the sampler that a run's workers use."""
    async with contextlib.AsyncExitStack() as cleanup:
        client = InferenceClient(config.rollout.model_copy(update={"workers": 1}))
        cleanup.push_async_callback(client.close)
        client.balancer.set_servers(servers)
        client.balancer.resume(step)
        budget = CreateBudget(config.agent.sandbox)
        sampler = await start_sampler(config, architecture, model, client, budget.reserve)
        cleanup.push_async_callback(sampler.close)
        return {
            name: await sampler.evaluate({row: prompts[row] for row in range(len(prompts))}, name)
            for name, prompts in sets.items()
        }
