"""The config sections that describe how a run is measured and shown."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from megarl.config.rollout import TopK, TopP
from megarl.config.section import Every, Section


class WatchConfig(Section):
    """`eval.watch`: how `megarl eval --watch` evaluates a run's checkpoints, apart from its training."""

    runner: Literal["local", "slurm"] = "local"
    """Where `megarl eval --watch` evaluates a checkpoint."""
    jobs: PositiveInt = 1
    """Checkpoints that it evaluates at once."""
    attempts: PositiveInt = 2
    """Attempts at each checkpoint, before it is recorded as failed."""


class EvalConfig(Section):
    """`eval`: when and how the held-out prompts are evaluated."""

    every: Every = Every(steps=50)
    """When `data.eval` is evaluated, besides step 0 and the end. Setting it replaces the default."""
    in_run: bool = True
    """With false, training never waits for an evaluation, and `megarl eval` alone uses `data.eval`."""
    samples: PositiveInt = 1
    """Responses to each prompt: the k of avg@k, and the largest of pass@k."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature; null is greedy for one sample, and `rollout.temperature` for more."""
    top_p: TopP = 1.0
    """Sample from the likeliest tokens that hold this much probability. `rollout.top_p` does not apply."""
    top_k: TopK = -1
    """Sample from at most so many tokens; -1 is all."""
    max_new_tokens: PositiveInt | None = None
    """The longest response; null is `rollout.max_new_tokens`."""
    pass_score: float = 1.0
    """The least reward that passes, for pass@k."""
    pass_key: str | None = None
    """The part of the reward that is compared with `pass_score`, such as `acc`; null is the whole."""
    watch: WatchConfig = WatchConfig()

    @model_validator(mode="after")
    def _samples_can_differ(self) -> Self:
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("eval.samples above 1 needs an eval.temperature above 0")
        return self


class WandbConfig(Section):
    """`monitor.wandb`: logging to Weights & Biases."""

    project: str | None = None
    """Log to this Weights & Biases project; null logs to none."""
    entity: str | None = None
    """The project's team; null is your default."""
    name: str | None = None
    """The run's name in that project; null is the name of `run.dir`."""
    mode: Literal["online", "offline"] = "online"
    """`offline` writes to `run.dir` only, for `wandb sync`."""


class MonitorConfig(Section):
    """`monitor`: what a run records, and where its metrics go."""

    dump_samples: bool = False
    """Write every trained sequence to `samples/`."""
    dump_routes: bool = True
    """With false, `samples/` leaves out the routes, which are most of its size."""
    stall_seconds: PositiveFloat = 300.0
    """Say what the run is waiting for whenever one phase has lasted this much longer."""
    tensorboard: bool = True
    """Write the metrics to `tensorboard/` too."""
    wandb: WandbConfig = WandbConfig()
