"""Policy losses: each maps the tokens that carry loss to one loss for each.

`objective` adds the importance weight, entropy and KL. This module uses only the methods of tensors, so that
preflight can read `LOSSES` without importing torch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from megarl.config.learner import AlgorithmConfig
from megarl.config.plugins import import_object

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    """What a loss is given: R sampled tokens, which may be any part of a micro-batch.

    Each tensor is float32 [R], and only `logprob`, `full_logprob` and `entropy` have a gradient.
    """

    logprob: Tensor  # under the weights being trained; with top-k or top-p, among the kept tokens
    entropy: Tensor  # over the whole vocabulary
    proximal: Tensor  # logprob under the proximal policy, which PPO's ratio is taken against
    rollout: Tensor  # logprob under the behaviour policy: the server that sampled the token
    reference: Tensor | None  # logprob under the reference model; None unless `kl_coef` is set
    advantage: Tensor
    # Gives each token the mean over its sequence, without a gradient. For `sequence_level` losses only.
    sequence_mean: Callable[[Tensor], Tensor]
    full_logprob: Tensor | None = None  # with top-k or top-p, `logprob` over the whole vocabulary
    # Further values by name, such as `teacher_logprob`. One that a token lacks is NaN.
    values: Mapping[str, Tensor] = field(default_factory=dict)


# Returns the losses [R], which tokens were clipped [R], and perhaps named values [R] to log the means of.
type PolicyLoss = Callable[
    [Tokens, AlgorithmConfig], tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Mapping[str, Tensor]]
]


def sequence_level[F: PolicyLoss](loss: F) -> F:
    """Mark a loss that calls `Tokens.sequence_mean`, so that it is given a micro-batch's tokens at once.

    The LM head must then compute the logits twice: four matrix products instead of three.
    """
    vars(loss)["sequence_level"] = True
    return loss


def ratio_of(log_ratio: Tensor) -> Tensor:
    """The probability ratio, from its logarithm."""
    # An infinite ratio would make a NaN of the zero gradient that clipping gives it.
    return log_ratio.clamp(-20, 20).exp()


def clip(ratio: Tensor, algorithm: AlgorithmConfig) -> Tensor:
    """Clamp a probability ratio to PPO's trust region, from 1 - `clip` to 1 + `clip_high`."""
    return ratio.clamp(1 - algorithm.clip, 1 + (algorithm.clip_high or algorithm.clip))


def surrogate(ratio: Tensor, advantage: Tensor, algorithm: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate objective as a loss [R], and which tokens it clipped [R].

    See "Proximal Policy Optimization Algorithms", arXiv:1707.06347. That loss grows without bound with the
    ratio where the advantage is negative. `dual_clip` caps it, as in "Mastering Complex Control in MOBA Games
    with Deep Reinforcement Learning", arXiv:1912.09729.
    """
    plain = -advantage * ratio
    losses = plain.maximum(-advantage * clip(ratio, algorithm))
    if algorithm.dual_clip is not None:
        capped = losses.minimum(-advantage * algorithm.dual_clip)
        losses = capped.where(advantage < 0, losses)
    return losses, losses != plain


def grpo(tokens: Tokens, algorithm: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """GRPO's loss: clipped PPO with one ratio for each token.

    See "DeepSeekMath", arXiv:2402.03300. With `clip_high` it is the loss of "DAPO", arXiv:2503.14476.
    """
    return surrogate(ratio_of(tokens.logprob - tokens.proximal), tokens.advantage, algorithm)


@sequence_level
def gspo(tokens: Tokens, algorithm: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """GSPO's loss: clipped PPO with one ratio for each sequence, the geometric mean of its tokens' ratios.

    This is the form GSPO-token of "Group Sequence Policy Optimization", arXiv:2507.18071.
    """
    log_ratio = tokens.sequence_mean(tokens.logprob - tokens.proximal)
    # The second term is 0. It gives each token the sequence's ratio as a value, and its own gradient.
    ratio = ratio_of(log_ratio + (tokens.logprob - tokens.logprob.detach()))
    return surrogate(ratio, tokens.advantage, algorithm)


def cispo(tokens: Tokens, algorithm: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """CISPO's loss: REINFORCE, weighted by the clipped ratio as a constant.

    Unlike in PPO, a clipped token keeps its gradient. See "MiniMax-M1: Scaling Test-Time Compute Efficiently
    with Lightning Attention", arXiv:2506.13585.
    """
    ratio = ratio_of(tokens.logprob.detach() - tokens.proximal)
    weight = clip(ratio, algorithm)
    return -weight * tokens.advantage * tokens.logprob, weight != ratio


def sft(tokens: Tokens, algorithm: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Supervised fine-tuning's loss: the cross-entropy of given tokens."""
    return -tokens.logprob, tokens.logprob.new_zeros(len(tokens.logprob)).bool()


LOSSES: dict[str, PolicyLoss] = {"grpo": grpo, "gspo": gspo, "cispo": cispo, "sft": sft}


def policy_loss(algorithm: AlgorithmConfig) -> PolicyLoss:
    """The function that `algorithm.loss` names: a built-in one, or the user's."""
    return LOSSES.get(algorithm.loss) or import_object(algorithm.loss)
