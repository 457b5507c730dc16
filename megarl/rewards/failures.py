"""Keeping count of failures, so that a few are reported and an endless run of them is not endured."""

import itertools
import sys
from collections import Counter

from megarl.rewards.scores import Score

_MOST_KINDS = 64  # of `once`, whose messages may quote what a client sent


def is_worth_saying(count: int) -> bool:
    """The 1st, 10th, 100th ... time that something happens."""
    return str(count).rstrip("0") == "1"


class Streak:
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


class Notices:
    """What is waiting for the console."""

    def __init__(self) -> None:
        self._failures = Counter[tuple[str, str]]()
        self._said: set[str] = set()
        self._waiting: list[str] = []

    def failed(self, subject: str, name: str, score: Score) -> None:
        """The worker's log gets every failure, and the console a few of each kind."""
        self._failures[name, score.status] += 1
        print(f"{subject}: {score.status}: {score.detail!r}", file=sys.stderr)
        if is_worth_saying(count := self._failures[name, score.status]):
            self._waiting.append(f"{subject} {score.detail} ({score.status} number {count})")

    def once(self, message: str) -> None:
        if message not in self._said and len(self._said) < _MOST_KINDS:
            self._said.add(message)
            self._waiting.append(message)

    def take(self) -> list[str]:
        waiting, self._waiting = self._waiting, []
        return waiting
