"""A run's whole reward: the functions that a row calls for, their weighted sum, and their failures."""

import asyncio
import itertools
import sys
from collections import Counter

from megarl.config.data import RewardConfig
from megarl.errors import MegarlError
from megarl.rewards.function import choice_for, function_names
from megarl.rewards.pool import Pool
from megarl.rewards.scores import OK, TIMEOUT, Answer, Score

# Waiting for a whole streak of timeouts would take half an hour, to learn of a function that never works.
_HUNG_PROMPTS = 3


class _Streak:
    """Failures in a row, in the order asked. Failures are often quicker, and so arrive together."""

    def __init__(self) -> None:
        self.tickets = itertools.count()
        self.longest = self._length = self._next = 0
        self._early: dict[int, bool] = {}

    def note(self, ticket: int, failed: bool) -> None:
        self._early[ticket] = failed
        while self._next in self._early:
            self._length = self._length + 1 if self._early.pop(self._next) else 0
            self.longest = max(self.longest, self._length)
            self._next += 1


class Scorer:
    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self._pools = {name: Pool(name, config) for name in function_names(config)}
        self._streaks = {name: _Streak() for name in self._pools}
        self._failures = Counter[tuple[str, str]]()
        self._last_failure: dict[str, str] = {}
        self._notices: list[str] = []
        self._unproven: dict[str, set[int | str]] = {
            name: set() for name in self._pools
        }  # prompts it hung on

    async def start(self) -> None:
        for pool in self._pools.values():
            await pool.start()

    async def close(self) -> None:
        for pool in self._pools.values():
            await pool.close()

    async def score(self, answer: Answer) -> Score:
        """If any part of a sum fails, so does the sum."""
        weights = choice_for(self._config, answer.row)
        parts = await asyncio.gather(*(self._part(name, answer) for name in weights))
        if failed := next((part for part in parts if part.status != OK), None):
            return failed
        total = sum(weight * (part.value or 0) for weight, part in zip(weights.values(), parts, strict=True))
        return Score(total, OK, "; ".join(part.detail for part in parts if part.detail))

    def take_notices(self) -> list[str]:
        """The 1st, 10th, 100th ... failure of each kind."""
        notices, self._notices = self._notices, []
        return notices

    async def _part(self, name: str, answer: Answer) -> Score:
        streak = self._streaks[name]
        ticket, failed = next(streak.tickets), False
        try:
            score = await self._pools[name].score(answer)
            failed = score.status != OK
        finally:
            streak.note(ticket, failed)
        if failed:
            score = Score(None, score.status, f"{name}, on prompt {answer.prompt_id!r}, {score.detail}")
            self._note_failure(name, score)
        self._check_proven(name, answer, score)
        if streak.longest >= (limit := self._config.max_failures_in_a_row):
            raise MegarlError(
                f"the reward failed on {limit} responses in a row (reward.max_failures_in_a_row): "
                f"{self._last_failure[name]}"
            )
        return score

    def _check_proven(self, name: str, answer: Answer, score: Score) -> None:
        if score.status == OK:
            self._unproven.pop(name, None)
        elif score.status == TIMEOUT and name in self._unproven:
            self._unproven[name].add(answer.prompt_id)
            if len(self._unproven[name]) >= _HUNG_PROMPTS:
                hung = f"has scored nothing yet, and ran out of time on {_HUNG_PROMPTS} prompts"
                raise MegarlError(f"the reward {hung}: {score.detail}")

    def _note_failure(self, name: str, score: Score) -> None:
        self._last_failure[name] = score.detail
        self._failures[name, score.status] += 1
        print(f"reward {score.status}: {score.detail!r}", file=sys.stderr)  # the worker's log
        if str(count := self._failures[name, score.status]).rstrip("0") == "1":
            self._notices.append(f"the reward {score.detail} ({score.status} number {count})")
