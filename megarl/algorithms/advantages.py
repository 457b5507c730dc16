"""Advantage estimators: from the rewards of a group, the responses to one prompt, to their advantages."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from megarl.config.learner import AlgorithmConfig, OverlongConfig
from megarl.config.plugins import import_object
from megarl.errors import MegarlError
from megarl.records import Group

type Scores = NDArray[np.float64]  # [responses]


def dr_grpo(rewards: Scores) -> Scores:
    """Dr. GRPO's advantage: the reward less the group's mean.

    Without GRPO's division, a prompt whose rewards barely differ gets no extra weight. See "Understanding
    R1-Zero-Like Training: A Critical Perspective", arXiv:2503.20783.
    """
    shifted = rewards - rewards[0]  # so that equal rewards give exactly 0
    return shifted - shifted.mean()


def grpo(rewards: Scores) -> Scores:
    """GRPO's advantage: the reward less the group's mean, over the group's sample standard deviation.

    See "DeepSeekMath: Pushing the Limits of Mathematical Reasoning in Open Language Models",
    arXiv:2402.03300.
    """
    spread = rewards.std(ddof=1) if len(rewards) > 1 else 0.0
    return dr_grpo(rewards) / (spread + 1e-6)


def rloo(rewards: Scores) -> Scores:
    """The leave-one-out advantage: the reward less the mean of the group's other rewards.

    For n responses that is Dr. GRPO's times n / (n - 1). See "Back to Basics: Revisiting REINFORCE Style
    Optimization for Learning from Human Feedback in LLMs", arXiv:2402.14740.
    """
    return dr_grpo(rewards) * len(rewards) / max(len(rewards) - 1, 1)


def none(rewards: Scores) -> Scores:
    """No advantage: the reward is only watched, as when a teacher gives all the signal."""
    return np.zeros_like(rewards)


ADVANTAGES: dict[str, Callable[[Scores], Scores]] = {
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "rloo": rloo,
    "none": none,
}


def overlong_penalty(lengths: Scores, overlong: OverlongConfig, max_new_tokens: int) -> Scores:
    """DAPO's soft length penalty, which is taken off each response's reward.

    It is 0 up to `overlong.tokens` before `max_new_tokens`, and rises linearly to `overlong.penalty` there.
    See "DAPO: An Open-Source LLM Reinforcement Learning System at Scale", arXiv:2503.14476.
    """
    if not overlong.tokens:
        return np.zeros_like(lengths)
    return overlong.penalty * np.clip(1 - (max_new_tokens - lengths) / overlong.tokens, 0, 1)


def with_advantages(group: Group, algorithm: AlgorithmConfig, max_new_tokens: int) -> Group:
    """Return the group with each trajectory's `advantage` set. Its `reward` stays as it was scored.

    An episode counts once in its group, and all its trajectories get the same advantage.
    """
    episodes = group.episodes()
    rewards = np.array([first.reward for first, *_ in episodes], np.float64)
    lengths = np.array([first.loss_mask.sum() for first, *_ in episodes], np.float64)
    rewards -= overlong_penalty(lengths, algorithm.overlong, max_new_tokens)
    function = ADVANTAGES.get(algorithm.advantage) or import_object(algorithm.advantage)
    advantages = np.asarray(function(rewards.copy()), np.float64)
    if advantages.shape != rewards.shape or not np.isfinite(advantages).all():
        raise MegarlError(
            f"algorithm.advantage: {algorithm.advantage} must give one finite number for each reward, "
            f"but gave {advantages.tolist()} for {rewards.tolist()} (prompt {group.prompt_id!r})"
        )
    pairs = zip(episodes, advantages.tolist(), strict=True)
    return replace(group, trajectories=[replace(t, advantage=value) for each, value in pairs for t in each])
