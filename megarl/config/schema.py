"""The whole config, and the sections that are about the run itself."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.agent import AgentConfig
from megarl.config.cluster import ClusterConfig, ResourcesConfig, SlurmConfig
from megarl.config.data import DataConfig, RewardConfig
from megarl.config.learner import AlgorithmConfig, LearnerConfig, ModelConfig, OptimizerConfig, ParallelConfig
from megarl.config.lora import LoraConfig
from megarl.config.monitor import EvalConfig, MonitorConfig
from megarl.config.rollout import FilterConfig, RolloutConfig, ServersConfig
from megarl.config.section import Every, Section
from megarl.config.sync import SyncConfig
from megarl.config.teacher import TeacherConfig

POLICY_POOL = "server"  # what the names of the policy's servers begin with


class RunConfig(Section):
    """`run`: where a run writes, what it computes on, and how long it lasts."""

    dir: str
    """The folder for all that the run writes."""
    device: Literal["cpu", "cuda"]
    """Where learners and servers compute."""
    seed: NonNegativeInt = 0
    """Decides the order of prompts and each sample's seed."""
    steps: PositiveInt = 100
    """Batches to train on."""
    epochs: PositiveFloat | None = None
    """In place of `steps`, as many as make this many passes over the training prompts if none is dropped."""
    branch_from: str | None = None
    """Another run's checkpoint to go on from, until this run has one of its own."""


class CheckpointConfig(Section):
    """`checkpoint`: when the state that a run resumes from is saved, and how many saves are kept."""

    every: Every = Every(steps=50)
    """When a checkpoint is due, besides the end and a graceful stop. Setting it replaces the default."""
    keep: PositiveInt = 2
    """How many of the latest complete checkpoints stay."""
    background: bool = False
    """Go on training while a checkpoint is written."""


class ExportConfig(Section):
    """`export`: the models that are kept in `exports/`, besides the final one in `hf/`."""

    every: Every | None = None
    """When a model is exported; null is never."""
    keep: PositiveInt | None = None
    """How many of the latest of those stay; null is all."""
    best: Annotated[str, Field(pattern=r"^-?(eval|rollout|train)/.+")] | None = None
    """A metric, as `eval/reward`, whose highest value picks `exports/best`. The lowest does for a loss, or
    with a `-` before the name."""


class Config(Section):
    """A run's whole config, with one field for each section of the YAML file."""

    run: RunConfig
    model: ModelConfig
    data: DataConfig
    reward: RewardConfig
    agent: AgentConfig = AgentConfig()
    rollout: RolloutConfig = RolloutConfig()
    teacher: TeacherConfig = TeacherConfig()
    filter: FilterConfig = FilterConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    lora: LoraConfig = LoraConfig()
    parallel: ParallelConfig = ParallelConfig()
    learner: LearnerConfig = LearnerConfig()
    megatron: dict[str, object] = {}
    """Further fields of Megatron's `TransformerConfig`, as `{moe_shared_expert_overlap: true}`."""
    optimizer: OptimizerConfig = OptimizerConfig()
    sync: SyncConfig = SyncConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    export: ExportConfig = ExportConfig()
    eval: EvalConfig = EvalConfig()
    monitor: MonitorConfig = MonitorConfig()
    cluster: ClusterConfig = ClusterConfig()
    resources: ResourcesConfig = ResourcesConfig()
    slurm: SlurmConfig = SlurmConfig()

    def for_set(self, name: str | None) -> "Config":
        """This config, with the `eval` settings of one held-out set."""
        own = self.data.eval.get(name or "") if isinstance(self.data.eval, dict) else None
        if own is None or isinstance(own, str):
            return self
        settings = own.model_dump(exclude={"path"}, exclude_none=True)
        return self.model_copy(update={"eval": self.eval.model_copy(update=settings)})

    @property
    def sft(self) -> bool:
        return self.algorithm.loss == "sft"

    @property
    def has_reward(self) -> bool:
        """Whether anything scores the responses that are trained on."""
        own = self.agent.enabled or self.rollout.function
        return not self.sft and bool(own or self.reward.function or self.reward.by_source)

    @property
    def generates(self) -> bool:
        """Whether the policy needs servers. SFT does only for an evaluation that has a reward."""
        scores = self.reward.function or self.reward.by_source
        return not self.sft or bool(scores and self.data.eval is not None and self.eval.in_run)

    @property
    def own_servers(self) -> dict[str, ServersConfig]:
        """The servers that megarl starts, by the name of their pool: the policy's, and each teacher's."""
        policy = (
            {POLICY_POOL: self.rollout.servers} if self.generates and not self.rollout.servers.urls else {}
        )
        return policy | {name: each.servers for name, each in self.teacher.pools.items() if not each.urls}
