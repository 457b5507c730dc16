"""The controller's time and memory for large steps, beside those of the workers that hold the payloads.

The controller runs in this process. The workers are real Ray actors whose generation is replaced by
arrays of the right size, so no server and no learner is needed.
"""

import argparse
import asyncio
import copy
import dataclasses
import os
import secrets
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from megarl.cluster.raylet import NodeSpec, ray_settings, start_raylet
from megarl.job.preflight import Job, check_job
from megarl.processes.network import LOOPBACK
from megarl.records import BatchLayout, Endpoint, Group, Trajectory
from megarl.rollout.controller import Controller
from megarl.rollout.worker import Worker

GROUP, TOP_K, STAGES, DATA_RANKS, MIB = 8, 8, 3, 16, 1 << 20


class SyntheticWorker(Worker):
    """A worker whose groups are arrays of zeros, made at once."""

    async def shape(self, tokens: int, layers: int) -> None:
        mask, routes = np.arange(tokens) > 0, np.zeros((tokens - 1, layers, TOP_K), np.uint8)
        ids = np.zeros(tokens, np.int32)
        self._template = Trajectory(ids, mask, ids.astype(np.float32), ids, routes, "", False, 0.0)

    async def cpu_seconds(self) -> float:
        return time.process_time()

    async def resume(self, version: int) -> None:
        self._template = dataclasses.replace(
            self._template, versions=np.full_like(self._template.tokens, version)
        )

    async def _group(self, draw: Any, prompt: Any, saved: Path | None) -> Group:
        # Copies, or the store would keep each shared array only once.
        members = [dataclasses.replace(copy.deepcopy(self._template), reward=n) for n in range(GROUP)]
        return Group(prompt.id, draw.epoch, "", members)


class IdleServer:
    """A supervisor of no server, which never reports trouble."""

    async def start(self) -> Endpoint:
        return Endpoint("idle", "", "", "")

    async def watch(self) -> None:
        await asyncio.Event().wait()

    async def stop(self) -> None:
        pass


async def run(
    job: Job, worker: Any, sequences: int, tokens: int, layers: int, steps: int
) -> list[list[float]]:
    """After each step: the controller's CPU seconds, the worker's, and the controller's MiB."""
    settings = {"prompts_per_step": sequences // GROUP, "max_staleness": 0}
    sections = {
        "rollout": job.config.rollout.model_copy(update=settings),
        "run": job.config.run.model_copy(update={"steps": steps}),
    }
    await worker.shape(tokens, layers)
    controller = Controller(job.config.model_copy(update=sections), [worker], {"idle": IdleServer()})
    await controller.start()
    await controller.started()
    layout = BatchLayout(
        DATA_RANKS, tuple(tuple(range(n, layers, STAGES)) for n in range(STAGES)), 2 * tokens
    )

    async def reading() -> list[float]:
        return [time.process_time(), await worker.cpu_seconds(), psutil.Process().memory_info().rss / MIB]

    readings = [await reading()]
    for step in range(steps):
        await controller.resume(step, await controller.pause(step), {})
        await controller.wait_for_batch()
        await controller.make_batch(layout, None)
        readings.append(await reading())
    await controller.collector.close()
    return readings


async def measure(job: Job, worker: Any, small_steps: int) -> None:
    print("sequences  layers  payload MiB  controller s  worker s  share  controller MiB added")
    for sequences, layers in ((512, 3), (512, 48), (1024, 3), (2048, 3), (4096, 3)):
        _, first, *_, last = await run(job, worker, sequences, 8192, layers, steps=3)
        ours, theirs = ((last[i] - first[i]) / 2 for i in (0, 1))
        payload = sequences * 8192 * (13 + layers * TOP_K) / MIB
        figures = f"{ours:12.3f}  {theirs:8.2f}  {ours / (ours + theirs):5.0%}  {last[2] - first[2]:6.1f}"
        print(f"{sequences:9}  {layers:6}  {payload:11.0f}  {figures}", flush=True)
    readings = await run(job, worker, 2 * GROUP, 64, 3, small_steps)
    marks = range(small_steps // 5, small_steps + 1, small_steps // 5)
    print("controller MiB over small steps:", ", ".join(f"{readings[n][2]:.1f} at {n}" for n in marks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small-steps", type=int, default=1000)
    small_steps, key = parser.parse_args().small_steps, secrets.token_hex(32)
    job = check_job("tiny", [])
    assert job.architecture.experts is not None
    experts = dataclasses.replace(job.architecture.experts, top_k=TOP_K)
    layers = tuple((attention, experts) for attention, _ in job.architecture.layers)
    architecture = dataclasses.replace(job.architecture, layers=layers)
    os.environ.update(ray_settings(LOOPBACK, key))
    import ray

    from megarl.rollout.actors import RemoteWorker
    from megarl.rollout.remote import RayStore, forward

    class RemoteSyntheticWorker(RemoteWorker):
        shape = forward(SyntheticWorker.shape)
        cpu_seconds = forward(SyntheticWorker.cpu_seconds)

    with tempfile.TemporaryDirectory() as logs:
        raylet, address = start_raylet(NodeSpec(LOOPBACK, None, [], False), key, Path(logs, "ray.log"))
        ray.init(address, log_to_driver=False)
        actor = ray.remote(max_concurrency=10_000)(SyntheticWorker)
        handle = actor.remote(job.config, architecture, Path(job.config.model.path), RayStore(), None)
        asyncio.run(measure(job, RemoteSyntheticWorker("worker", handle), small_steps))
        ray.shutdown()
        raylet.stop()


if __name__ == "__main__":
    main()
