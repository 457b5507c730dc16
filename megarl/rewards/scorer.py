"""A run's whole reward: the functions that a row calls for, their weighted sum, and their failures."""

import asyncio
import math

from megarl.config.data import RewardConfig
from megarl.errors import MegarlError
from megarl.records import metric_name
from megarl.rewards.failures import Notices, Streak
from megarl.rewards.function import choice_for, function_names
from megarl.rewards.pool import Pool
from megarl.rewards.scores import ABSTAINED, ERROR, OK, TIMEOUT, RewardInput, Score

# A function that times out on this many prompts before it has scored any ends the run. Waiting for
# `reward.max_failures_in_a_row` timeouts would take half an hour to show that it never works.
_HUNG_PROMPTS = 3


class Scorer:
    """Scores responses with the run's reward functions, and ends the run if one of them keeps failing."""

    def __init__(self, config: RewardConfig, group_size: float = math.inf) -> None:
        """`group_size` is the most responses that are scored for one draw of a prompt."""
        self._config, self.group_size = config, group_size
        self._pools = {name: Pool(name, config) for name in function_names(config)}
        self._streaks = {name: Streak(config.max_failures_in_a_row, group_size) for name in self._pools}
        short = {name: name if "//" in name else name.rpartition(":")[2] for name in self._pools}
        unique = len(set(short.values())) == len(short)
        self._terms = {name: metric_name(short[name] if unique else name) for name in short}
        self._last_failure: dict[str, str] = {}
        self.notices = Notices()
        # For each function that has scored nothing yet, the prompts that it hung on.
        self._unproven: dict[str, set[int | str]] = {name: set() for name in self._pools}

    async def start(self) -> None:
        for pool in self._pools.values():
            await pool.start()

    async def close(self) -> None:
        for pool in self._pools.values():
            await pool.close()

    async def score(self, reward_input: RewardInput) -> Score:
        """The weighted sum of the row's reward functions, less any that abstain.

        If one of them fails, or all abstain, the sum fails.
        """
        if not (weights := choice_for(self._config, reward_input.row)):
            return Score(None, ERROR, "gave no reward, and there is no reward.function")
        tickets = {name: next(self._streaks[name].tickets) for name in weights}
        parts: dict[str, Score] = {}
        try:
            scores = await asyncio.gather(*(self._pools[name].score(reward_input) for name in weights))
            if all(score.status == ABSTAINED for score in scores):
                scores = [Score(None, ERROR, score.detail) for score in scores]
            parts = {name: s for name, s in zip(weights, scores, strict=True) if s.status != ABSTAINED}
        finally:
            for name, ticket in tickets.items():
                self._streaks[name].note(
                    ticket, reward_input.prompt_id, name in parts and parts[name].status != OK
                )
        parts = {name: self._reported(name, reward_input, part) for name, part in parts.items()}
        if failed := next((part for part in parts.values() if part.status != OK), None):
            return failed
        total = sum(weights[name] * (part.value or 0) for name, part in parts.items())
        detail = "; ".join(part.detail for part in parts.values() if part.detail)
        numbers: dict[str, float] = {}
        for name, part in parts.items():
            term = self._terms[name]
            # A name that another term or an earlier function has taken gets its own function's before it.
            taken = {*numbers, *(self._terms[each] for each in weights if len(weights) > 1)}
            numbers |= {f"{term}.{key}" if key in taken else key: x for key, x in part.parts.items()}
            numbers |= {term: part.value or 0} if len(weights) > 1 else {}
        return Score(total, OK, detail, numbers)

    def _reported(self, name: str, reward_input: RewardInput, score: Score) -> Score:
        """Report a failure of one function, and end the run if the function has passed its limits."""
        if score.status != OK:
            score = Score(None, score.status, f"{name}, on prompt {reward_input.prompt_id!r}, {score.detail}")
            self._last_failure[name] = score.detail
            self.notices.failed("the reward", name, score)
        self._check_proven(name, reward_input, score)
        if length := self._streaks[name].fatal_length:
            raise MegarlError(
                f"the reward failed on {length} responses in a row (reward.max_failures_in_a_row): "
                f"{self._last_failure[name]}"
            )
        return score

    def _check_proven(self, name: str, reward_input: RewardInput, score: Score) -> None:
        """End the run if a function that has never given a score keeps timing out."""
        if score.status == OK:
            self._unproven.pop(name, None)
        elif score.status == TIMEOUT and name in self._unproven:
            self._unproven[name].add(reward_input.prompt_id)
            if len(self._unproven[name]) >= _HUNG_PROMPTS:
                hung = f"has scored nothing yet, and ran out of time on {_HUNG_PROMPTS} prompts"
                raise MegarlError(f"the reward {hung}: {score.detail}")
