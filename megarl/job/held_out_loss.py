"""SFT's evaluation: the loss on the held-out rows, and their reward if there is a reward function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from megarl.evaluation.metrics import Evaluation
from megarl.records import Batch, NeedsWeights
from megarl.rollout.client import RolloutClient


@dataclass(frozen=True)
class HeldOutLoss:
    """The loop's `Evaluator` for `algorithm.loss: sft`. All ranks call it together."""

    rollouts: RolloutClient
    mean_loss: Callable[[Batch], float]  # of the learner, which must be awake
    wake_learner: Callable[[], None]
    generates: bool

    def evaluate(self, stop: Callable[[], bool], trajectories: Path) -> Evaluation | NeedsWeights | None:
        result = self.rollouts.evaluate(stop, trajectories) if self.generates else Evaluation({}, [])
        if isinstance(result, Evaluation) and (batch := self.rollouts.held_out_batch()):
            self.wake_learner()
            return replace(result, metrics=result.metrics | {"eval/loss": self.mean_loss(batch)})
        return result
