"""The interface between `AgentRollout` and the two ways to run an agent: as a function, or in a sandbox."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from megarl.agents.gateway.episodes import Episode
from megarl.data.files import Prompt
from megarl.rewards.scores import TIMEOUT, Score

# Opens the episode at the gateway. The agent runs inside this context: only there does the episode's API key
# work and `agent.timeout` count. It raises `TimeoutError` when that time is up.
type Access = Callable[[], AbstractAsyncContextManager[Episode]]


class InfrastructureError(Exception):
    """The episode failed, and the policy is not to blame."""


class AgentLoop(Protocol):
    """A way to run an agent."""

    async def run(self, prompt: Prompt, access: Access) -> Score | None:
        """Run one episode and return its score, or None to have `reward.function` score the last reply."""

    def close(self) -> None: ...


def timed_out(seconds: float) -> Score:
    return Score(None, TIMEOUT, f"ran past agent.timeout ({seconds:g} s)")
