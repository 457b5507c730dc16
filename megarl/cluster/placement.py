"""Where servers may run, and whether there is room for them."""

import os
import time
from typing import Any

import ray

from megarl.cluster.raylet import SERVER_NODE
from megarl.config.schema import Config
from megarl.errors import MegarlError


def server_options(config: Config) -> dict[str, Any]:
    """Ray's options for one server's supervisor."""
    options: dict[str, Any] = {"num_gpus": config.rollout.servers.tp if config.run.device == "cuda" else 0}
    if not config.cluster.ray_address:
        options["resources"] = {SERVER_NODE: 0.001}
    if config.run.device == "cpu":
        options["scheduling_strategy"] = "SPREAD"
    return options


def check_room(config: Config) -> None:
    """Waits for the server nodes. Ray would wait for ever for resources that do not exist."""
    servers, cluster = config.rollout.servers, config.cluster
    deadline = time.monotonic() + cluster.timeout
    while len(nodes := _server_nodes(config)) < cluster.server_nodes:
        if time.monotonic() > deadline:
            joined = f"{len(nodes)} of {cluster.server_nodes} server nodes joined"
            raise MegarlError(f"only {joined} within cluster.timeout; run `megarl node` on each")
        time.sleep(0.2)
    gpus = [int(node.get("GPU", 0)) for node in nodes]
    if config.run.device == "cuda" and (fit := sum(count // servers.tp for count in gpus)) < servers.count:
        raise MegarlError(
            f"the rollout servers need {servers.count} x {servers.tp} GPUs, but the {sum(gpus)} "
            f"that the learner leaves (by node: {gpus}) fit only {fit} such servers"
        )


def cpu_threads(config: Config, learners: int) -> tuple[int, int]:
    """Threads for each learner rank and each server rank, on a machine with so many `learners`."""
    if config.cluster.threads:
        return config.cluster.threads, config.cluster.threads
    cores, servers = len(os.sched_getaffinity(0)), config.rollout.servers.count * config.rollout.servers.tp
    if config.rollout.max_staleness and not config.cluster.server_nodes:  # they compute at the same time
        learners = servers = learners + servers
    return max(1, cores // learners), max(1, cores // servers)


def _server_nodes(config: Config) -> list[dict[str, float]]:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [node for node in nodes if SERVER_NODE in node or config.cluster.ray_address]
