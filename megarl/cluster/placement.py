"""Where servers may run, and whether there is room for them."""

import os
import time
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from megarl.cluster.allocation import room_problem
from megarl.cluster.raylet import SERVER_NODE
from megarl.config.schema import Config
from megarl.errors import MegarlError


def server_places(config: Config) -> list[list[dict[str, Any]]]:
    """Ray's options for the supervisor of each part of each server."""
    servers = config.rollout.servers
    gpus = servers.tp // servers.nodes if config.run.device == "cuda" else 0
    resources = {} if config.cluster.ray_address else {SERVER_NODE: 0.001}
    options = {"num_gpus": gpus, "resources": resources}
    if servers.nodes == 1:
        return [[options | {"scheduling_strategy": "DEFAULT" if gpus else "SPREAD"}]] * servers.count
    bundle = resources | {"GPU": gpus} if gpus else resources | {"CPU": 0.001}
    groups = [
        ray.util.placement_group([bundle] * servers.nodes, "STRICT_SPREAD") for _ in range(servers.count)
    ]
    return [
        [
            options | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, n)}
            for n in range(servers.nodes)
        ]
        for group in groups
    ]


def check_room(config: Config, learner_nodes: int) -> None:
    """Waits for the server nodes. Ray would wait for ever for resources that do not exist."""
    servers, cluster = config.rollout.servers, config.cluster
    deadline = time.monotonic() + cluster.timeout
    while not cluster.ray_address and (joined := len(_nodes()) - learner_nodes) < cluster.server_nodes:
        if time.monotonic() > deadline:
            count = f"{joined} of {cluster.server_nodes} server nodes"
            raise MegarlError(f"only {count} joined within cluster.timeout; run `megarl node` on each")
        time.sleep(0.2)
    nodes = [
        node["Resources"] for node in _nodes() if SERVER_NODE in node["Resources"] or cluster.ray_address
    ]
    if config.run.device == "cuda" and (
        problem := room_problem(servers, [int(n.get("GPU", 0)) for n in nodes])
    ):
        raise MegarlError(problem)
    if len(nodes) < servers.nodes:
        raise MegarlError(f"each rollout server needs {servers.nodes} nodes, but servers have {len(nodes)}")


def check_not_shared(host: str, gpus: int, ranks: int) -> None:
    """In a cluster that is not ours, the raylet of a learner's node must leave out the learner's GPUs."""
    offered = int(
        sum(node["Resources"].get("GPU", 0) for node in _nodes() if node["NodeManagerAddress"] == host)
    )
    if offered and offered > gpus - ranks:
        raise MegarlError(
            f"Ray offers {offered} GPUs on {host}, where the learner uses the first {ranks} of {gpus}. Start "
            "that node's raylet with only the others in CUDA_VISIBLE_DEVICES, or with --num-gpus=0"
        )


def cpu_threads(config: Config, learners: int) -> tuple[int, int]:
    """Threads for each learner rank and each server rank, on a machine with so many `learners`."""
    if config.cluster.threads:
        return config.cluster.threads, config.cluster.threads
    cores, servers = len(os.sched_getaffinity(0)), config.rollout.servers.count * config.rollout.servers.tp
    if config.rollout.max_staleness and not config.cluster.server_nodes:  # they compute at the same time
        learners = servers = learners + servers
    return max(1, cores // learners), max(1, cores // servers)


def _nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]
