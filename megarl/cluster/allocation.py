"""How nodes, and the GPUs of each node, are divided between the learner and the servers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from megarl.config.rollout import ServersConfig
from megarl.config.schema import POLICY_POOL, Config
from megarl.errors import ConfigError


@dataclass(frozen=True)
class GpuRoles[T]:
    """One node's GPUs, by the role that has them."""

    learner: Sequence[T]  # by local rank
    servers: Sequence[T]


def divide_gpus[T](gpus: Sequence[T], learner_ranks: int, *, colocate: bool) -> GpuRoles[T]:
    """Say which of a node's GPUs each role has: the learner's ranks the first ones, and servers the rest.

    Colocated servers have the learner's too. The plan, the check of a machine and what a node offers to Ray
    for placing servers all follow this.
    """
    return GpuRoles(learner=gpus[:learner_ranks], servers=gpus if colocate else gpus[learner_ranks:])


@dataclass(frozen=True)
class Allocation:
    """A job's nodes, by role. Servers also get the GPUs that the learner leaves on its own nodes."""

    learner_nodes: int
    ranks_per_node: int
    server_nodes: int


def allocate(config: Config, ranks: int) -> Allocation:
    """Divide `slurm.nodes` nodes between a learner of so many ranks and the servers, or say why not."""
    slurm, servers = config.slurm, config.own_servers
    cuda, elsewhere = config.run.device == "cuda", bool(not servers or config.cluster.ray_address)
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
    colocate = config.cluster.colocate
    if colocate and allocation.server_nodes:
        raise ConfigError(
            [
                f"with cluster.colocate every node is the learner's, but its {ranks} ranks take {nodes} of "
                f"slurm.nodes ({slurm.nodes}); lower that, or raise cluster.learner_ranks"
            ]
        )
    if cuda and not elsewhere:
        ranks_by_node = [allocation.ranks_per_node] * nodes + [0] * allocation.server_nodes
        gpus = range(slurm.gpus_per_node)
        free = [len(divide_gpus(gpus, count, colocate=colocate).servers) for count in ranks_by_node]
        if problem := room_problem(servers, free):
            more_nodes = f"raise slurm.nodes ({slurm.nodes}), or set cluster.colocate"
            raise ConfigError([f"{problem}; {'lower rollout.servers.count' if colocate else more_nodes}"])
    return allocation


def with_nodes_counted(config: Config, ranks: int) -> Config:
    """Fill in `slurm.nodes` for a job whose server nodes are started by hand, which has no need to set it."""
    if not config.cluster.server_nodes or "nodes" in config.slurm.model_fields_set:
        return config
    nodes = _fewest_nodes(config, ranks) + config.cluster.server_nodes
    return config.model_copy(update={"slurm": config.slurm.model_copy(update={"nodes": nodes})})


def _fewest_nodes(config: Config, ranks: int) -> int:
    return math.ceil(ranks / config.slurm.gpus_per_node) if config.run.device == "cuda" else 1


def room_problem(pools: Mapping[str, ServersConfig], free: list[int]) -> str | None:
    """Why these pools of servers do not fit nodes with so many `free` GPUs, or None if they do."""
    for name, servers in pools.items():
        if problem := _pool_problem(servers, free):
            return (
                problem
                if name == POLICY_POOL
                else f"for the {name}, {problem.replace('rollout.', 'teacher.')}"
            )
        for _ in range(servers.count):  # each takes its GPUs from the emptiest nodes
            share = servers.tp // servers.nodes
            free = [n - share * (place < servers.nodes) for place, n in enumerate(sorted(free, reverse=True))]
    return None


def _pool_problem(servers: ServersConfig, free: list[int]) -> str | None:
    """Say why the servers do not fit on nodes with so many `free` GPUs each, or None if they do."""
    places = [count // (servers.tp // servers.nodes) for count in free]
    # A server that spans nodes has one part on each, so a node takes at most one part of each server.
    if sum(min(count, servers.count) for count in places) >= servers.count * servers.nodes:
        return None
    spread = f" on {servers.nodes} nodes" if servers.nodes > 1 else " on one node"
    by_node = ", ".join(str(count) for count in free if count) or "none"
    return (
        f"the rollout servers need {servers.count * servers.tp} GPUs "
        f"({servers.count} x {servers.tp}{spread}), but the learner leaves {sum(free)} (by node: {by_node})"
    )
