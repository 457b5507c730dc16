"""The settings that cannot be combined with `cluster.colocate`."""

from collections.abc import Iterator

from megarl.config.schema import Config


def colocation_problems(config: Config) -> list[str]:
    """One line for each setting that rules out colocation, if the config asks for it."""
    if not config.cluster.colocate:
        return []
    return [f"cluster.colocate cannot be combined with {conflict}" for conflict in _conflicts(config)]


def _conflicts(config: Config) -> Iterator[str]:
    rollout, sync, cluster = config.rollout, config.sync, config.cluster
    if rollout.max_staleness:
        yield (
            f"rollout.max_staleness: {rollout.max_staleness}, as the servers sleep while the learner trains; "
            "leave it out, or set it to 0"
        )
    if rollout.servers.urls:
        yield "rollout.servers.urls, as megarl must start the servers on the learner's GPUs; leave it out"
    if cluster.ray_address:
        yield "cluster.ray_address, as that cluster would choose the servers' GPUs; leave it out"
    if cluster.server_nodes:
        yield "cluster.server_nodes, as the servers run on the learner's nodes; leave it out"
    if config.resources.worker.gpus:
        yield (
            "resources.worker.gpus, as a worker cannot give its GPUs back; "
            "serve the reward model from another machine, and give its URL as reward.function"
        )
    if sync.link == "nccl":
        yield "sync.link: nccl, as NCCL cannot join two processes on one GPU; set it to gloo or null"
    if sync.delta:
        yield "sync.delta, as a server wakes without the weights that a delta builds on; set it to false"
