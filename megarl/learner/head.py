"""The LM head: from the last stage's hidden states to logprobs or the loss, with the fused kernels.

It takes the place of Megatron's output layer, which would build logits of [tokens, vocabulary]. Only the R
tokens that carry loss reach it, and `megarl_kernels` works through them a chunk at a time.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from megarl.algorithms.losses import Tokens, policy_loss
from megarl.algorithms.objective import kl_estimate, objective
from megarl.config.learner import AlgorithmConfig, LearnerConfig
from megarl.errors import MegarlError
from megarl.learner.inputs import Inputs, Targets
from megarl.learner.loss_scale import LossWeights
from megarl.learner.metrics import MetricAccumulator
from megarl.models import Architecture
from megarl_kernels import linear_logprob, linear_token_loss


@dataclass(frozen=True)
class LMHead:
    """Computes logprobs or the loss from hidden states.

    With its positional arguments bound, `logprobs` or `loss` is an `output_processor` of Megatron's
    `HybridModel`, which passes the hidden states and the output layer as keywords.
    """

    architecture: Architecture
    algorithm: AlgorithmConfig
    learner: LearnerConfig
    temperature: float  # the rollouts', so that logprobs are those of the distribution that was sampled

    def logprobs(self, inputs: Inputs, **outputs: Any) -> Tensor:
        """The logprobs of this rank's targets [R], among the tokens that each was sampled from."""
        hidden, weight = self._operands(inputs.targets, **outputs)
        logprob, _, *kept = linear_logprob(
            hidden, weight, inputs.targets.ids, kept=inputs.targets.kept, **self._options()
        )
        return kept[0] if kept else logprob

    def full_logprobs(self, inputs: Inputs, **outputs: Any) -> Tensor:
        """The same over the whole vocabulary."""
        hidden, weight = self._operands(inputs.targets, **outputs)
        return linear_logprob(hidden, weight, inputs.targets.ids, **self._options())[0]

    def loss(
        self,
        factors: LossWeights,
        accumulator: MetricAccumulator,
        first: bool,
        inputs: Inputs,
        **outputs: Any,
    ) -> Tensor:
        """This rank's share of the update's loss for one micro-batch, times the loss scale: a scalar.

        `first` says that the update is the first of its step, when the weights are still those of the newest
        policy version. Only then do fresh tokens count towards `fresh_gap_mean`.
        """
        targets, algorithm = inputs.targets, self.algorithm
        hidden, weight = self._operands(targets, **outputs)
        policy, weights = policy_loss(algorithm), factors.token_weights(targets.episode_length)
        whole_sequences = getattr(policy, "sequence_level", False)
        mean = partial(_sequence_mean, inputs) if whole_sequences else _no_sequence_mean
        # All tensor-parallel ranks see the same tokens, so only one adds them to the metrics.
        counted = parallel_state.get_tensor_model_parallel_rank() == 0

        def token_loss(rows: slice, full: Tensor, entropy: Tensor, kept: Tensor | None = None) -> Tensor:
            """The losses of one chunk of the targets. The kernel calls it while it has their logits."""
            logprob, values = (
                full if kept is None else kept,
                {name: x[rows] for name, x in targets.values.items()},
            )
            proximal = (
                logprob.detach() if targets.proximal_logprobs is None else targets.proximal_logprobs[rows]
            )
            reference = None if targets.reference_logprobs is None else targets.reference_logprobs[rows]
            tokens = Tokens(
                logprob,
                entropy,
                proximal,
                targets.rollout_logprobs[rows],
                reference,
                targets.advantage[rows],
                mean,
                None if kept is None else full,
                values if len(full) else defaultdict(lambda: full.detach()),  # no tokens, and so no names
            )
            losses, observed = objective(tokens, policy, algorithm)
            if counted:
                _observe(
                    accumulator,
                    tokens,
                    observed,
                    None if algorithm.loss == "sft" else targets.fresh[rows] & first,
                )
            return losses

        options: dict[str, Any] = self._options() | {"kept": targets.kept}
        # The kernel adds the weight's gradient straight into Megatron's float32 buffer, not by autograd.
        options["weight_grad"] = weight.main_grad if weight.requires_grad else None
        if whole_sequences:
            results = linear_logprob(hidden, weight.detach(), targets.ids, **options)
            loss = (token_loss(slice(None), *results) * weights).sum()
        else:
            options["token_weights"] = weights
            loss, *_ = linear_token_loss(hidden, weight.detach(), targets.ids, token_loss, **options)
        if counted:
            accumulator.add("loss", loss / factors.scale, count=0)
        # An overlapped reduction waits for autograd to report each weight's gradient. A weight that is also
        # this stage's embedding needs no help: the embedding's backward pass reports it, later.
        if self.learner.overlap_grad_reduce and weight is outputs["output_layer"].weight:
            loss = _ReportGradient.apply(loss, weight)
        return loss

    def _operands(
        self, targets: Targets, hidden_states: Tensor, output_layer: Any, output_weight: Any, **unused: Any
    ) -> tuple[Tensor, Any]:
        """The hidden states [R, H] of the loss tokens, and this rank's rows of the weight [V / tp, H]."""
        weight = output_layer.weight if output_weight is None else output_weight
        # Wait for an overlapped gather of the weight, as the output layer that we bypass would have.
        ensure_params_ready([weight])
        if parallel_state.get_tensor_model_parallel_world_size() > 1:
            # Its backward pass also sums the gradient over the vocabulary's shards.
            hidden_states = gather_from_sequence_parallel_region(hidden_states)
        return hidden_states.squeeze(1).index_select(0, targets.rows), weight

    def _options(self) -> dict[str, Any]:
        return {
            "temperature": self.temperature,
            "backend": self.learner.kernels,
            "logit_scale": self.architecture.logit_scale,
            "vocab_size": self.architecture.vocab_size,
            "group": parallel_state.get_tensor_model_parallel_group(),
            "reduce_hidden_grad": False,
        }


@torch.no_grad()
def _observe(
    accumulator: MetricAccumulator, tokens: Tokens, observed: dict[str, Tensor], fresh: Tensor | None
) -> None:
    """Add a chunk's tokens to the metrics. `fresh` is None if no server sampled them."""
    if fresh is not None:
        gap = (tokens.logprob - tokens.rollout).abs()
        accumulator.add("logprob_gap_mean", gap)
        accumulator.add("fresh_gap_mean", gap.masked_fill(~fresh, 0), fresh.sum())
        accumulator.add("rollout_kl", kl_estimate(tokens.rollout, tokens.logprob))
    accumulator.add("entropy", tokens.entropy)
    for name, values in observed.items():
        if name == "teacher_kl" or name.startswith("loss/"):  # NaN marks a token that has no such value
            accumulator.add(name, values.float().nan_to_num(0.0), (~values.isnan()).sum())
        else:
            accumulator.add(name, values)


def _sequence_mean(inputs: Inputs, values: Tensor) -> Tensor:
    """Give each target the mean of `values` [R] over its sequence, whose tokens lie on all CP ranks."""
    targets = inputs.targets
    sums = values.new_zeros(inputs.packed.sequences).index_add_(0, targets.sequence, values.detach())
    dist.all_reduce(sums, group=parallel_state.get_context_parallel_group())
    return sums[targets.sequence] / targets.sequence_length


def _no_sequence_mean(values: Tensor) -> NoReturn:
    raise MegarlError(
        "algorithm.loss: a loss that calls sequence_mean needs the decorator "
        "megarl.algorithms.losses.sequence_level"
    )


class _ReportGradient(torch.autograd.Function):
    """Gives the weight a dummy gradient, which tells Megatron that its `main_grad` may be reduced."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        ctx.weight.grad_added_to_main_grad = True
        return upstream, torch.empty_like(ctx.weight) if ctx.needs_input_grad[1] else None
