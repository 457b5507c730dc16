"""How `slurm.nodes` nodes are divided between the learner and the servers."""

import math
from dataclasses import dataclass

from megarl.config.rollout import ServersConfig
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
        nodes = _fewest_nodes(config, ranks)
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


def with_nodes_counted(config: Config, ranks: int) -> Config:
    """Those who start server nodes by hand give no `slurm.nodes`."""
    if not config.cluster.server_nodes or "nodes" in config.slurm.model_fields_set:
        return config
    nodes = _fewest_nodes(config, ranks) + config.cluster.server_nodes
    return config.model_copy(update={"slurm": config.slurm.model_copy(update={"nodes": nodes})})


def _fewest_nodes(config: Config, ranks: int) -> int:
    return math.ceil(ranks / config.slurm.gpus_per_node) if config.run.device == "cuda" else 1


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
