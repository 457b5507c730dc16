"""The config sections that describe the machines."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.section import Section


class ClusterConfig(Section):
    learner_ranks: PositiveInt | None = None
    """Ranks that `megarl train` launches; null is the fewest that fit `parallel`."""
    ray_address: str | None = None
    """An existing Ray cluster to join; null starts a private one."""
    server_nodes: NonNegativeInt = 0
    """Nodes that run only servers, each through `megarl node`. With 0, servers share the learner's nodes."""
    threads: PositiveInt | None = None
    """Of each learner and server rank on a CPU; null shares the machine's cores among them."""
    timeout: PositiveFloat = 1800.0
    """Seconds that a rank waits for the others, and that the run waits for its nodes to join."""
