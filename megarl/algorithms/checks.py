"""Checks of the config's `algorithm` section. They import torch only if a user's own function does."""

from collections.abc import Collection, Iterator

from megarl.algorithms.advantages import ADVANTAGES
from megarl.algorithms.losses import LOSSES
from megarl.config.learner import AlgorithmConfig
from megarl.config.plugins import callable_problems


def algorithm_problems(algorithm: AlgorithmConfig) -> list[str]:
    """List every problem within the section. `megarl.learner.checks` has those that involve the model."""
    problems = [
        *_function_problems("algorithm.loss", algorithm.loss, LOSSES),
        *_function_problems("algorithm.advantage", algorithm.advantage, ADVANTAGES),
    ]
    if algorithm.dual_clip is not None and algorithm.loss in ("gspo", "cispo"):
        problems.append(f"algorithm.dual_clip has no meaning with algorithm.loss: {algorithm.loss}")
    if algorithm.importance.mode != "none" and algorithm.proximal != "learner":
        problems.append("algorithm.importance.mode needs algorithm.proximal: learner, or every weight is 1")
    if algorithm.loss == "sft" and algorithm.proximal == "learner":
        problems.append("algorithm.proximal: learner has no meaning with algorithm.loss: sft")
    if algorithm.importance.low >= algorithm.importance.high:
        problems.append("algorithm.importance.low must be below algorithm.importance.high")
    return problems


def _function_problems(key: str, value: str, built_in: Collection[str]) -> Iterator[str]:
    """Check that `value` names a built-in function, or a user's that can be imported."""
    if value in built_in:
        return
    if ":" not in value:
        yield f"{key}: {value!r} is none of {', '.join(built_in)}, nor pkg.module:fn or file.py:fn"
    else:
        yield from callable_problems(key, value)
