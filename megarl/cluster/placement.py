"""Where Ray puts the rollout side's actors, and whether the cluster has room for the servers.

Ray is offered only the GPUs that `allocation.divide_gpus` gives to servers, so it may use any that it knows.
"""

import os
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from megarl.cluster.allocation import room_problem
from megarl.cluster.raylet import SERVER_NODE
from megarl.config.rollout import ServersConfig
from megarl.config.schema import Config
from megarl.errors import MegarlError


@dataclass(frozen=True)
class Places:
    """Where each actor goes, as the options to start it with."""

    servers: dict[str, list[list[dict[str, Any]]]]  # by pool, [server][its nodes], for the supervisors
    # [learner node], for the controller and the workers, which must survive the loss of a server's node.
    beside_learner: list[dict[str, Any]]


def find_places(config: Config, learner_nodes: list[str]) -> Places:
    """Place the actors, or raise if there is no room. `learner_nodes` are Ray's node ids, rank 0's first."""
    beside = [
        {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)} for node in learner_nodes
    ]
    if not config.own_servers:
        return Places({}, beside)
    if config.cluster.ray_address and config.run.device == "cuda":
        _check_not_shared(learner_nodes)
    _check_room(config, len(learner_nodes))
    return Places({pool: _server_places(config, each) for pool, each in config.own_servers.items()}, beside)


def _check_not_shared(learner_nodes: list[str]) -> None:
    """Refuse a user's own Ray cluster if it offers GPUs on a learner's node: it does not say which ones."""
    hosts = {node["NodeManagerAddress"] for node in live_nodes() if node["NodeID"] in learner_nodes}
    for node in live_nodes():
        if node["NodeManagerAddress"] in hosts and (gpus := int(node["Resources"].get("GPU", 0))):
            raise MegarlError(
                f"Ray offers {gpus} GPUs on {node['NodeManagerAddress']}, where the learner runs, and might "
                "give a server the learner's own. Start that node's raylet with --num-gpus=0"
            )


def _server_places(config: Config, servers: ServersConfig) -> list[list[dict[str, Any]]]:
    """Options for each server's supervisors. A server that spans nodes gets a placement group."""
    gpus = servers.gpus_on_a_node(config.run.device)
    # A sliver of this resource keeps a supervisor to the nodes that are meant for servers.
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
    """Wait for the server nodes to join, and raise if the servers do not fit. Ray would wait for ever."""
    pools, cluster = config.own_servers, config.cluster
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
        problem := room_problem(pools, [int(n.get("GPU", 0)) for n in nodes])
    ):
        raise MegarlError(problem)
    if len(nodes) < (needed := max(servers.nodes for servers in pools.values())):
        raise MegarlError(f"each rollout server needs {needed} nodes, but servers have {len(nodes)}")


def cpu_threads(config: Config, learners: int) -> tuple[int, int]:
    """The threads of each learner rank and of each server rank, on a machine with so many learner ranks."""
    if config.cluster.threads:
        return config.cluster.threads, config.cluster.threads
    cores, servers = (
        len(os.sched_getaffinity(0)),
        max(sum(each.count * each.tp for each in config.own_servers.values()), 1),
    )
    if config.rollout.max_staleness and not config.cluster.server_nodes:  # they compute at the same time
        learners = servers = learners + servers
    return max(1, cores // learners), max(1, cores // servers)


def live_nodes() -> list[dict[str, Any]]:
    """Ray's description of each node that is up."""
    return [node for node in ray.nodes() if node["Alive"]]
