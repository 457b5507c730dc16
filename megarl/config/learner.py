"""The config sections that describe the model and how it is trained."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.section import Section

# The defaults that `run.device` sets, by section.
DEVICE_DEFAULTS: dict[str, dict[str, dict[str, str]]] = {
    "cpu": {"model": {"dtype": "float32"}, "learner": {"backend": "torch", "kernels": "torch"}},
    "cuda": {
        "model": {"dtype": "bfloat16"},
        "learner": {"backend": "transformer_engine", "kernels": "triton"},
    },
}


class ModelConfig(Section):
    path: str
    """A Hugging Face folder or hub name."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """Of the weights in the learner and the servers. `bfloat16` when `run.device` is `cuda`."""


class ParallelConfig(Section):
    tp: PositiveInt = 1
    """Tensor parallelism. Above 1 it brings sequence parallelism with it."""
    pp: PositiveInt = 1
    """Pipeline stages."""
    vpp: PositiveInt | None = None
    """Virtual pipeline stages on each rank."""
    cp: PositiveInt = 1
    """Context parallelism."""
    ep: PositiveInt = 1
    """Expert parallelism."""
    etp: PositiveInt = 1
    """Tensor parallelism within each expert."""


class LearnerConfig(Section):
    backend: Literal["torch", "transformer_engine"] = "torch"
    """What the layers are built from. `transformer_engine` when `run.device` is `cuda`."""
    kernels: Literal["torch", "triton"] = "torch"
    """The back end of the fused head and the gradient kernels. `triton` when `run.device` is `cuda`."""
    max_tokens_per_microbatch: PositiveInt = 4096
    """The most tokens in one packed micro-batch, padding included."""


class OptimizerConfig(Section):
    lr: NonNegativeFloat = 1e-6
    """The learning rate of AdamW."""
    betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)] = [
        0.9,
        0.999,
    ]
    """Adam's decay rates."""
    eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay."""
    clip_grad: NonNegativeFloat = 1.0
    """The largest gradient norm; 0 switches clipping off."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises linearly."""


class AlgorithmConfig(Section):
    loss: str = "grpo"
    """The policy loss."""
    aggregation: Literal["token-mean"] = "token-mean"
    """How token losses add up to the step's loss."""
    entropy_coef: float = 0.0
    """Weight of the entropy bonus."""
