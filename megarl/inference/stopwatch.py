"""A clock that runs only some of the time."""

import time
from collections.abc import Callable


class Stopwatch:
    """Adds up the time, by `clock`, for which a condition holds."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._before = clock, 0.0
        self._since: float | None = None

    def seconds(self) -> float:
        return self._before + (0 if self._since is None else self._clock() - self._since)

    def run(self, running: bool) -> None:
        """Start or stop the clock. Setting the state that it already has changes nothing."""
        self._before, self._since = self.seconds(), self._clock() if running else None
