"""Where servers may run, and whether there is room for them."""

import os
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from megarl.cluster.allocation import room_problem
from megarl.cluster.raylet import SERVER_NODE
from megarl.config.schema import Config
from megarl.errors import MegarlError


@dataclass(frozen=True)
class Places:
    """Ray's options for actors."""

    servers: list[list[dict[str, Any]]]  # for the supervisor of each part of each server
    beside_learner: list[dict[str, Any]]  # for each of its nodes: what runs there outlives a server's node


def find_places(config: Config, learner_nodes: list[str]) -> Places:
    """`learner_nodes` are Ray's ids, rank 0's first."""
    beside = [
        {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)} for node in learner_nodes
    ]
    if config.rollout.servers.urls:
        return Places([], beside)
    if config.cluster.ray_address and config.run.device == "cuda":
        _check_not_shared(learner_nodes)
    _check_room(config, len(learner_nodes))
    return Places(_server_places(config), beside)


def _check_not_shared(learner_nodes: list[str]) -> None:
    """A cluster that is not ours does not tell which of a node's GPUs it offers, so it may offer none."""
    hosts = {node["NodeManagerAddress"] for node in live_nodes() if node["NodeID"] in learner_nodes}
    for node in live_nodes():
        if node["NodeManagerAddress"] in hosts and (gpus := int(node["Resources"].get("GPU", 0))):
            raise MegarlError(
                f"Ray offers {gpus} GPUs on {node['NodeManagerAddress']}, where the learner runs, and might "
                "give a server the learner's own. Start that node's raylet with --num-gpus=0"
            )


def _server_places(config: Config) -> list[list[dict[str, Any]]]:
    servers = config.rollout.servers
    gpus = servers.gpus_on_a_node(config.run.device)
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


def _check_room(config: Config, learner_nodes: int) -> None:
    """Waits for the server nodes. Ray would wait for ever for resources that do not exist."""
    servers, cluster = config.rollout.servers, config.cluster
    deadline = time.monotonic() + cluster.timeout
    while not cluster.ray_address and (joined := len(live_nodes()) - learner_nodes) < cluster.server_nodes:
        if time.monotonic() > deadline:
            count = f"{joined} of {cluster.server_nodes} server nodes"
            raise MegarlError(f"only {count} joined within cluster.timeout; run `megarl node` on each")
        time.sleep(0.2)
    nodes = [
        node["Resources"] for node in live_nodes() if SERVER_NODE in node["Resources"] or cluster.ray_address
    ]
    if config.run.device == "cuda" and (
        problem := room_problem(servers, [int(n.get("GPU", 0)) for n in nodes])
    ):
        raise MegarlError(problem)
    if len(nodes) < servers.nodes:
        raise MegarlError(f"each rollout server needs {servers.nodes} nodes, but servers have {len(nodes)}")


def cpu_threads(config: Config, learners: int) -> tuple[int, int]:
    """Threads for each learner rank and each server rank, on a machine with so many `learners`."""
    if config.cluster.threads:
        return config.cluster.threads, config.cluster.threads
    cores, servers = len(os.sched_getaffinity(0)), config.rollout.servers.count * config.rollout.servers.tp
    if config.rollout.max_staleness and not config.cluster.server_nodes:  # they compute at the same time
        learners = servers = learners + servers
    return max(1, cores // learners), max(1, cores // servers)


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]
