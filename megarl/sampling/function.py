"""Running the user's `rollout.function`, with its time limit and its failures."""

import traceback
from dataclasses import replace
from typing import Any

from megarl.config.plugins import import_object
from megarl.errors import MegarlError
from megarl.records import Trajectory
from megarl.rewards.failures import Streak
from megarl.rewards.function import as_score
from megarl.rewards.scores import ERROR, OK, TIMEOUT, Score
from megarl.sampling.episode import RolloutEpisode
from megarl.sampling.limits import longest_sequence
from megarl.sampling.policy import Policy
from megarl.sampling.responses import Response, ScoredResponse
from megarl.sampling.rollouts import Attempt, Rollout


class FunctionRollout(Rollout):
    """Calls `function(episode, row)`. An episode that a checkpoint finds unfinished begins again."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._function = import_object(str(policy.config.rollout.function))
        self._streak = Streak(policy.config.reward.max_failures_in_a_row, policy.scorer.group_size)
        self._last_failure = ""

    async def __call__(self, attempt: Attempt) -> Response:
        policy, prompt = self.policy, attempt.prompt
        longest, _ = longest_sequence(policy.config, policy.architecture, training=attempt.training)
        episode, ticket, failed = RolloutEpisode(policy, attempt, longest), next(self._streak.tickets), False
        try:
            sequence, score = await self._run(episode, attempt)
            failed = score is not None and score.status != OK
        finally:
            self._streak.note(ticket, prompt.id, failed)
        if score is None:
            given = attempt.generation.prompt
            score = await policy.score(
                prompt, episode.text, episode.truncated, given, episode.tokens[len(given) :]
            )
        elif failed:
            score = replace(score, detail=f"on {prompt.name} {score.detail}")
            self._last_failure = score.detail
            policy.scorer.notices.failed("rollout.function", "rollout.function", score)
        if length := self._streak.fatal_length:
            streak = f"{length} episodes in a row failed (reward.max_failures_in_a_row)"
            raise MegarlError(f"{streak}: rollout.function {self._last_failure}")
        versions = sequence.versions[sequence.loss_mask].tolist() if sequence else []
        scored = ScoredResponse(
            episode.text, len(versions), episode.truncated, min(versions, default=None), score
        )
        return Response(scored, [sequence] if sequence and attempt.training else [])

    async def _run(self, episode: RolloutEpisode, attempt: Attempt) -> tuple[Trajectory | None, Score | None]:
        """The episode's sequence, and its score, which is None if the reward is to give it."""
        seconds = self.policy.config.rollout.episode_timeout
        try:
            async with self.policy.client.balancer.time_limit(episode.session, seconds) as limit:
                returned: Any = await self._function(episode, dict(attempt.prompt.row))
            sequence = episode.trajectory()
        except (Exception, SystemExit) as error:
            if limit.expired():
                return episode.trajectory(), Score(
                    None, TIMEOUT, f"ran past rollout.episode_timeout ({seconds:g} s)"
                )
            return None, Score(
                None, ERROR, "raised:\n" + "".join(traceback.format_exception(error, limit=-8))
            )
        finally:
            if episode.fault and not limit.expired():
                raise episode.fault
        if sequence is None:
            return None, Score(None, ERROR, "returned without having generated a token")
        return sequence, None if returned is None else as_score(returned)
