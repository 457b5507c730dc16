"""A token's whole loss, and what it is divided by when an update's tokens are added up.

loss = importance weight x policy loss - entropy_coef x entropy + kl_coef x KL to the reference
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from megarl.algorithms.losses import PolicyLoss, Tokens, ratio_of
from megarl.config.learner import Aggregation, AlgorithmConfig, ImportanceConfig
from megarl.errors import MegarlError
from megarl.per_token import FULL_LOGPROB, TEACHER_LOGPROB


def kl_estimate(sampled: Tensor, other: Tensor) -> Tensor:
    """Schulman's k3 estimate of KL(sampled || other), from the logprobs of tokens drawn from the first."""
    log_ratio = (other - sampled).clamp(-20, 20)
    return torch.expm1(log_ratio) - log_ratio


def importance_weights(tokens: Tokens, importance: ImportanceConfig) -> tuple[Tensor, Tensor]:
    """Each token's importance weight [R], and whether `importance.low` or `high` changed it [R].

    The weight is the proximal policy's probability over the server's. It corrects for staleness, and for the
    two engines' numerical differences.

    - `none` is decoupled PPO: "Batch size-invariance for policy optimization", arXiv:2110.00641.
    - `truncate` is truncated importance sampling, as in "IMPALA", arXiv:1802.01561.
    - `mask` is IcePop: "Every Step Evolves", arXiv:2510.18855.
    """
    weights = bounded = ratio_of(tokens.proximal - tokens.rollout)
    if importance.mode == "truncate":
        bounded = weights.clamp(importance.low, importance.high)
    elif importance.mode == "mask":
        bounded = weights * ((importance.low <= weights) & (weights <= importance.high))
    return bounded, bounded != weights


def distilling(tokens: Tokens, coefficient: float) -> tuple[Tokens, Tensor]:
    """The tokens with the teacher's term in their advantage, and an estimate of KL(rollout || teacher) [R].

    The policy gradient of that term is the gradient of the reverse KL, token by token. See "On-Policy
    Distillation of Language Models", arXiv:2306.13649. A token that no teacher scored has NaN, and no term.
    """
    gap = tokens.values.get(FULL_LOGPROB, tokens.rollout) - tokens.values[TEACHER_LOGPROB]
    return replace(tokens, advantage=tokens.advantage - coefficient * gap.nan_to_num(0.0)), gap


def objective(
    tokens: Tokens, policy: PolicyLoss, algorithm: AlgorithmConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return each token's whole loss [R], and by name the values [R] whose means become metrics."""
    observed = {}
    if TEACHER_LOGPROB in tokens.values:
        tokens, observed["teacher_kl"] = distilling(tokens, algorithm.distill_coef)
    losses, observed["clip_fraction"], own = _checked(policy(tokens, algorithm), tokens, algorithm.loss)
    observed |= {f"loss/{name}": values for name, values in own.items()}
    if algorithm.proximal == "learner":
        weights, observed["importance_clip_fraction"] = importance_weights(tokens, algorithm.importance)
        losses = losses * weights
    if algorithm.entropy_coef:
        losses = losses - algorithm.entropy_coef * tokens.entropy
    if tokens.reference is not None:
        observed["reference_kl"] = kl_estimate(
            tokens.logprob if tokens.full_logprob is None else tokens.full_logprob, tokens.reference
        )
        losses = losses + algorithm.kl_coef * observed["reference_kl"]
    return losses, observed


def _checked(returned: object, tokens: Tokens, name: str) -> tuple[Tensor, Tensor, Mapping[str, Tensor]]:
    """What a policy loss returned: the losses, which tokens were clipped, and any values of its own."""
    if isinstance(returned, tuple | list) and len(returned) in (2, 3):
        losses, clipped, own = returned[0], returned[1], returned[2] if len(returned) == 3 else {}
        if isinstance(own, Mapping) and all(
            isinstance(each, Tensor) and each.shape == tokens.logprob.shape
            for each in (losses, clipped, *own.values())
        ):
            return losses, clipped, own
    raise MegarlError(
        f"algorithm.loss: {name} must return two tensors with one entry for each token: the losses, and "
        "which tokens were clipped. A dict of more such tensors may follow, whose means become metrics"
    )


def denominators(
    mode: Aggregation, lengths: Tensor, tokens: int, episodes: int, max_new_tokens: int
) -> Tensor:
    """What each token's loss is divided by under an aggregation mode, as int64 [R].

    `lengths` [R] counts the loss tokens of each token's episode. `tokens` and `episodes` count what carries
    loss in the whole update, so the result depends on neither micro-batches nor ranks.
    """
    match mode:
        case "token-mean":  # DAPO, arXiv:2503.14476
            return torch.full_like(lengths, tokens)
        case "seq-mean-token-mean":  # GRPO, arXiv:2402.03300
            return lengths * episodes
        case "seq-mean-token-sum":
            return torch.full_like(lengths, episodes)
        case "seq-mean-token-sum-norm":  # Dr. GRPO, arXiv:2503.20783
            return torch.full_like(lengths, episodes * max_new_tokens)
