"""The whole config, and the sections that are about the run itself."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.learner import AlgorithmConfig, LearnerConfig, ModelConfig, OptimizerConfig, ParallelConfig
from megarl.config.rollout import DataConfig, RewardConfig, RolloutConfig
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


class EvalConfig(Section):
    every: Every = Every(steps=50)


class MonitorConfig(Section):
    dump_samples: bool = False
    """Write every trained sequence to `samples/`."""


class ClusterConfig(Section):
    learner_ranks: PositiveInt | None = None
    """Ranks that `megarl train` launches; null is the fewest that fit `parallel`."""
    ray_address: str | None = None
    """An existing Ray cluster to join; null starts a private one."""


class Config(Section):
    run: RunConfig
    model: ModelConfig
    data: DataConfig
    reward: RewardConfig
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    parallel: ParallelConfig = ParallelConfig()
    learner: LearnerConfig = LearnerConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    sync: SyncConfig = SyncConfig()
    eval: EvalConfig = EvalConfig()
    monitor: MonitorConfig = MonitorConfig()
    cluster: ClusterConfig = ClusterConfig()
