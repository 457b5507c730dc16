"""The whole config, and the sections that are about the run itself."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.learner import AlgorithmConfig, LearnerConfig, ModelConfig, OptimizerConfig, ParallelConfig
from megarl.config.rollout import DataConfig, FilterConfig, RewardConfig, RolloutConfig
from megarl.config.section import Section
from megarl.config.sync import SyncConfig


class RunConfig(Section):
    dir: str
    """The folder for all that the run writes."""
    device: Literal["cpu", "cuda"]
    """Where learners and servers compute."""
    seed: NonNegativeInt = 0
    """Decides the order of prompts and each sample's seed."""
    steps: PositiveInt = 100
    """Batches to train on."""


class Every(Section):
    steps: PositiveInt | None = None
    """Due after this many steps."""
    epochs: PositiveInt | None = None
    """Due after this many passes over the training prompts."""
    seconds: PositiveFloat | None = None
    """Due after this much running time."""


class CheckpointConfig(Section):
    every: Every = Every(steps=50)
    """When one is due. There is also one at the end, and on a graceful stop."""
    keep: PositiveInt = 2
    """How many of the latest complete checkpoints stay."""
    background: bool = False
    """Go on training while it is written."""


class EvalConfig(Section):
    every: Every = Every(steps=50)
    """When `data.eval` is evaluated, besides step 0 and the end."""


class MonitorConfig(Section):
    dump_samples: bool = False
    """Write every trained sequence to `samples/`."""
    stall_seconds: PositiveFloat = 300.0
    """Say what the run is waiting for whenever one phase has lasted this much longer."""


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


class Config(Section):
    run: RunConfig
    model: ModelConfig
    data: DataConfig
    reward: RewardConfig
    rollout: RolloutConfig = RolloutConfig()
    filter: FilterConfig = FilterConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    parallel: ParallelConfig = ParallelConfig()
    learner: LearnerConfig = LearnerConfig()
    megatron: dict[str, object] = {}
    """Further fields of Megatron's `TransformerConfig`, as `{moe_shared_expert_overlap: true}`."""
    optimizer: OptimizerConfig = OptimizerConfig()
    sync: SyncConfig = SyncConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    monitor: MonitorConfig = MonitorConfig()
    cluster: ClusterConfig = ClusterConfig()
