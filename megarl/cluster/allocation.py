"""How `slurm.nodes` nodes are divided between the learner and the servers."""

import importlib.util
import math
import os
from dataclasses import dataclass

from megarl.config.rollout import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, ServersConfig
from megarl.config.schema import Config
from megarl.errors import ConfigError


@dataclass(frozen=True)
class Allocation:
    learner_nodes: int
    ranks_per_node: int  # they take each node's first GPUs
    server_nodes: int


def allocate(config: Config, ranks: int) -> Allocation:
    slurm, servers = config.slurm, config.rollout.servers
    cuda, elsewhere = config.run.device == "cuda", bool(servers.urls or config.cluster.ray_address)
    if elsewhere:
        nodes = slurm.nodes
    elif config.cluster.server_nodes:
        nodes = slurm.nodes - config.cluster.server_nodes
    else:
        nodes = math.ceil(ranks / slurm.gpus_per_node) if cuda else 1
    if not 0 < nodes <= slurm.nodes or (cuda and ranks > nodes * slurm.gpus_per_node):
        room = max(0, min(nodes, slurm.nodes))
        left = f"{room * slurm.gpus_per_node} GPUs" if cuda else f"{room} nodes"
        raise ConfigError(
            [f"the learner has {ranks} ranks, but slurm.nodes ({slurm.nodes}) leaves it {left}"]
        )
    if ranks % nodes:
        raise ConfigError(
            [f"the learner's {ranks} ranks (cluster.learner_ranks) do not divide among {nodes} nodes"]
        )
    allocation = Allocation(nodes, ranks // nodes, slurm.nodes - nodes)
    if cuda and not elsewhere:
        spare = slurm.gpus_per_node - allocation.ranks_per_node
        free = [spare] * nodes + [slurm.gpus_per_node] * allocation.server_nodes
        if problem := room_problem(servers, free):
            raise ConfigError([f"{problem}; raise slurm.nodes ({slurm.nodes})"])
    return allocation


def room_problem(servers: ServersConfig, free: list[int]) -> str | None:
    """Why the servers do not fit on nodes that have so many `free` GPUs each, if they do not."""
    places = [count // (servers.tp // servers.nodes) for count in free]
    # A node takes at most one part of each server.
    if sum(min(count, servers.count) for count in places) >= servers.count * servers.nodes:
        return None
    spread = f" on {servers.nodes} nodes" if servers.nodes > 1 else " on one node"
    by_node = ", ".join(str(count) for count in free if count) or "none"
    return (
        f"the rollout servers need {servers.count * servers.tp} GPUs "
        f"({servers.count} x {servers.tp}{spread}), but the learner leaves {sum(free)} (by node: {by_node})"
    )


def cluster_problems(config: Config) -> list[str]:
    servers, cluster, problems = config.rollout.servers, config.cluster, []
    if servers.tp % servers.nodes:
        problems.append(
            f"rollout.servers.nodes ({servers.nodes}) must divide rollout.servers.tp ({servers.tp})"
        )
    if cluster.server_nodes and (servers.urls or cluster.ray_address):
        problems.append("cluster.server_nodes must be 0 with rollout.servers.urls or cluster.ray_address")
    if servers.urls and not os.environ.get(ADMIN_KEY_VARIABLE):
        problems.append(
            f"rollout.servers.urls needs the servers' --admin-api-key in ${ADMIN_KEY_VARIABLE}, "
            f"and their --api-key, if they have one, in ${API_KEY_VARIABLE}"
        )
    if config.checkpoint.background and not importlib.util.find_spec("nvidia_resiliency_ext"):
        problems.append(
            "checkpoint.background needs nvidia-resiliency-ext, which is in megarl's extra `cuda`"
        )
    if len({url.rstrip("/") for url in servers.urls}) < len(servers.urls):
        problems.append("rollout.servers.urls names a server twice")
    return problems
