"""The config sections that describe the model and how it is trained."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.section import Section

# The defaults that `run.device` sets, by section.
DEVICE_DEFAULTS: dict[str, dict[str, dict[str, object]]] = {
    "cpu": {
        "model": {"dtype": "float32"},
        "learner": {"backend": "torch", "kernels": "torch"},
        "sync": {"bucket_mb": 4.0},
    },
    "cuda": {
        "model": {"dtype": "bfloat16"},
        "learner": {"backend": "transformer_engine", "kernels": "triton"},
    },
}


class ModelConfig(Section):
    """`model`: the weights that training starts from."""

    path: str
    """A Hugging Face folder or hub name."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The type of the weights in the learner and the servers. `bfloat16` when `run.device` is `cuda`."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model's tokenizer, if it has any."""


class ParallelConfig(Section):
    """`parallel`: how the learner divides the model among its ranks. The rest is data parallelism."""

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
    layers_per_stage: list[PositiveInt] | None = None
    """One number for each of the `pp` x `vpp` stages, in the model's order; null divides them evenly."""


class LearnerConfig(Section):
    """`learner`: how the learner computes, and which weights it trains."""

    backend: Literal["torch", "transformer_engine"] = "torch"
    """What the layers are built from. `transformer_engine` when `run.device` is `cuda`."""
    kernels: Literal["torch", "triton"] = "torch"
    """The back end of the fused head and the gradient kernels. `triton` when `run.device` is `cuda`."""
    max_tokens_per_microbatch: PositiveInt = 4096
    """The most tokens in one packed micro-batch, padding included. A shared token counts once."""
    freeze: list[str] = []
    """Shell patterns for Hugging Face tensor names that are not trained, as `*.mlp.gate.weight`."""
    recompute: bool = False
    """Keep only each layer's input, and compute its activations again in the backward pass."""
    share_prefixes: bool | None = None
    """Compute a shared prefix, such as a group's prompt, only once; null does so wherever it applies."""
    overlap_grad_reduce: bool = False
    """Reduce gradients during the backward pass."""
    overlap_param_gather: bool = False
    """Gather updated weights during the next update's forward pass. Needs `overlap_grad_reduce`."""
    bucket_size: PositiveInt | None = None
    """Parameters in each overlapped message; null is Megatron's choice."""
    dispatcher: Literal["alltoall", "deepep"] = "alltoall"
    """How tokens reach their experts. `deepep` needs the `transformer_engine` back end."""
    peak_tflops: PositiveFloat | None = None
    """One device's peak, for `perf/mfu`; null takes the published one of an A100, H100, H200 or B200."""


class LossScaleConfig(Section):
    """`optimizer.loss_scale`: dynamic loss scaling, for `float16`."""

    initial: PositiveFloat = 65536.0
    """The first loss scale in `float16`. Other dtypes are not scaled."""
    minimum: PositiveFloat = 1.0
    """The scale is never halved below this."""
    window: PositiveInt = 100
    """Updates in a row without overflow that double the scale."""
    hysteresis: PositiveInt = 1
    """Overflows since the scale last grew that it takes to start halving it."""


class OptimizerConfig(Section):
    """`optimizer`: AdamW, its learning-rate schedule and gradient clipping."""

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
    decay: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls from the end of the warm-up to `run.steps`."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate at which the decay ends."""
    offload: bool = False
    """Keep the optimizer's state in host memory. Needs the `transformer_engine` back end."""
    loss_scale: LossScaleConfig = LossScaleConfig()
    max_skips: NonNegativeInt = 16
    """Updates in a row that may be skipped for a non-finite gradient before the run ends."""


class ImportanceConfig(Section):
    """`algorithm.importance`: bounds on the off-policy correction, as in truncated importance sampling."""

    mode: Literal["none", "truncate", "mask"] = "none"
    """What becomes of an importance weight outside `low` to `high`: kept, set to the bound, or set to 0."""
    low: NonNegativeFloat = 0.0
    """The least ratio of the proximal policy's probability to the rollout's."""
    high: PositiveFloat = 2.0
    """The greatest ratio of the proximal policy's probability to the rollout's."""


class OverlongConfig(Section):
    """`algorithm.overlong`: DAPO's soft penalty on responses that near the length limit."""

    tokens: NonNegativeInt = 0
    """The penalty grows over this many last tokens of `rollout.max_new_tokens`; 0 switches it off."""
    penalty: NonNegativeFloat = 1.0
    """The reward that a response of full length loses."""


type Aggregation = Literal[
    "token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"
]


class AlgorithmConfig(Section):
    """`algorithm`: advantages and the loss. A user's own loss is given this section."""

    loss: str = "grpo"
    """The policy loss: `grpo`, `gspo`, `cispo`, `sft`, `pkg.module:fn` or `file.py:fn`."""
    advantage: str = "grpo"
    """The advantage estimator: `grpo`, `dr_grpo`, `rloo`, `none`, `pkg.module:fn` or `file.py:fn`."""
    aggregation: Aggregation = "token-mean"
    """How token losses add up to an update's loss."""
    clip: PositiveFloat = 0.2
    """The probability ratio is clipped below at 1 - `clip`."""
    clip_high: PositiveFloat | None = None
    """The probability ratio is clipped above at 1 + `clip_high`; null is `clip`."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """In the `grpo` loss, the greatest ratio that counts for a token of negative advantage."""
    proximal: Literal["rollout", "learner"] = "rollout"
    """Whose logprobs the ratio is taken against. `learner` is decoupled PPO."""
    importance: ImportanceConfig = ImportanceConfig()
    entropy_coef: float = 0.0
    """Weight of the entropy bonus."""
    kl_coef: NonNegativeFloat = 0.0
    """Weight of the KL divergence from the model at `model.path`. Without LoRA that takes a copy."""
    distill_coef: NonNegativeFloat = 0.0
    """Each token's advantage gains this times the teacher's logprob less the rollout's."""
    aux_loss_coef: NonNegativeFloat = 0.0
    """Weight of the routers' load-balancing loss."""
    overlong: OverlongConfig = OverlongConfig()
    updates_per_batch: PositiveInt = 1
    """Optimizer updates in each step, each on its own part of the batch."""
