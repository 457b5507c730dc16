"""A rollout is a function from a prompt to one scored response. This is its interface, and the simplest one.

SingleTurn        one completion                                  this file
FunctionRollout   the user's own, in tokens: `rollout.function`   function.py
AgentRollout      an agent's episode, through the gateway         megarl/agents/rollout.py
Demonstration     the row's own answer, for SFT                   demonstrations.py
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from megarl.data.files import Prompt
from megarl.inference.balancer import ServerAffinity, Session
from megarl.inference.generation import Generation, SamplingParams
from megarl.sampling.policy import Policy
from megarl.sampling.responses import Response, ScoredResponse


@dataclass(frozen=True)
class Attempt:
    """One of a group's responses, before it is made."""

    prompt: Prompt
    # The prompt's ids, and the seed. Checkpoints save what a rollout samples into it.
    generation: Generation
    sampling: SamplingParams
    affinity: ServerAffinity
    training: bool  # or else it is for an evaluation, which needs no sequences


class Rollout(ABC):
    """Makes one response. Groups, staleness, replay, packing and evaluation are the same for all kinds."""

    can_score_again = False  # a finished response's reward follows from its tokens

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @abstractmethod
    async def __call__(self, attempt: Attempt) -> Response: ...

    async def start(self) -> None:
        """Set up what it needs, in the worker's event loop."""
        return None

    async def close(self) -> None:
        return None

    def encode(self, prompt: Prompt, limit: int) -> list[int]:
        """The ids that each of the prompt's responses begins with."""
        return self.policy.encode(prompt, limit)

    def prompt_text(self, prompt: Prompt, ids: list[int]) -> str:
        """The prompt as it is shown to people, in reports and sample files."""
        return self.policy.tokenizer.decode(ids)


class SingleTurn(Rollout):
    """Generates one completion, and has the reward score it."""

    can_score_again = True

    async def __call__(self, attempt: Attempt) -> Response:
        policy, generation = self.policy, attempt.generation
        await policy.generate(generation, attempt.sampling, Session(attempt.affinity))
        text, truncated = policy.tokenizer.decode(generation.tokens), not generation.stopped
        score = await policy.score(attempt.prompt, text, truncated, generation.prompt, generation.tokens)
        scored = ScoredResponse(text, len(generation.tokens), truncated, generation.versions[0], score)
        return Response(scored, [generation.trajectory(text, 0.0)] if attempt.training else [])
