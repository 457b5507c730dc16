"""The sequence that a user's rollout function builds: sampled stretches, and given ones between them."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from megarl import per_token
from megarl.inference.balancer import Session
from megarl.inference.generation import Generation
from megarl.records import Trajectory
from megarl.sampling.policy import Policy
from megarl.sampling.rollouts import Attempt


@dataclass(frozen=True)
class Completion:
    """What one call of `RolloutEpisode.generate` sampled."""

    tokens: list[int]
    text: str  # with the stop string, if it ended at one
    truncated: bool  # it ended for want of room
    # Yours to fill, for a loss of your own to read: by name, one number, or one for each token.
    values: dict[str, Any] = field(default_factory=dict)


class RolloutEpisode:
    """One sequence, which begins as the templated prompt. Its sampled tokens are trained, and no others."""

    def __init__(self, policy: Policy, attempt: Attempt, longest: int) -> None:
        self.tokenizer = policy.tokenizer.pretrained  # transformers' own
        self.session = Session(attempt.affinity)
        self.truncated = False  # some stretch ended for want of room
        self.fault: Exception | None = None  # an error of the servers, which the function must not swallow
        self._policy, self._attempt, self._longest = policy, attempt, longest
        self._tokens = list(attempt.generation.prompt)
        self._stretches: list[tuple[Generation, Completion]] = []
        self._generating = False

    @property
    def tokens(self) -> list[int]:
        """A copy of the sequence so far, with the prompt."""
        return self._tokens.copy()

    @property
    def text(self) -> str:
        """The text of all that follows the prompt."""
        return self._policy.tokenizer.decode(self._tokens[len(self._attempt.generation.prompt) :])

    def append(self, tokens: Iterable[int]) -> None:
        """Add tokens that are context and are not trained, such as a tool's result."""
        self._check_idle()
        given, size = list(tokens), self._policy.tokenizer.vocab_size
        for token in given:  # an id past the embedding would crash the server
            if not isinstance(token, int | np.integer) or not 0 <= token < size:
                raise ValueError(f"append takes token ids from 0 to {size - 1}, not {token!r:.40}")
        self._tokens += map(int, given)

    async def generate(
        self, max_new_tokens: int | None = None, stop: Sequence[str] | None = None
    ) -> Completion:
        """Sample a stretch. The defaults are the config's. With no room left, it is empty and truncated."""
        self._check_idle()
        sampling = self._attempt.sampling
        wanted = sampling.max_new_tokens if max_new_tokens is None else max_new_tokens
        strings = sampling.stop if stop is None else (stop,) if isinstance(stop, str) else tuple(stop)
        if not isinstance(wanted, int) or wanted < 1 or not all(isinstance(s, str) and s for s in strings):
            raise ValueError("generate takes a max_new_tokens above 0, and stop strings that are not empty")
        known_rows = self._end - 1 if self._stretches else 0
        generation = Generation(self.tokens, self._attempt.generation.seed, known_rows=known_rows)
        room, self._generating = min(wanted, self._longest - len(self._tokens)), True
        try:
            await asyncio.sleep(0)  # so that a function that loops with no room left can still time out
            await self._policy.generate(
                generation, replace(sampling, max_new_tokens=room, stop=strings), self.session
            )
        except Exception as error:
            self.fault = error
            raise
        finally:
            self._generating = False
        text = self._policy.tokenizer.decode(generation.tokens)
        completion = Completion(generation.tokens.copy(), text, not generation.stopped)
        self.truncated |= completion.truncated
        if generation.tokens:
            self._tokens += generation.tokens
            self._stretches.append((generation, completion))
        return completion

    def trajectory(self) -> Trajectory | None:
        """The sequence up to its last sampled token, or None if it has none."""
        if not self._stretches:
            return None
        mask, runs = np.zeros(self._end, np.bool_), []
        logprobs, versions = np.zeros(self._end, np.float32), np.zeros(self._end, np.int32)
        for generation, completion in self._stretches:
            span = slice(len(generation.prompt), len(generation.prompt) + len(generation.tokens))
            mask[span], logprobs[span], versions[span] = True, generation.logprobs, generation.versions
            shape = (len(generation.tokens),)
            own = {str(name): np.broadcast_to(np.float32(x), shape) for name, x in completion.values.items()}
            runs.append((span.start, span.stop, own | generation.values))
        routes = [each for generation, _ in self._stretches for each in generation.routes]
        return Trajectory(
            tokens=np.array(self._tokens[: self._end], np.int32),
            loss_mask=mask,
            logprobs=logprobs,
            versions=versions,
            routes=np.concatenate(routes) if routes else None,
            text=self.text,
            truncated=self.truncated,
            reward=0.0,
            values=per_token.place(self._end, runs),
        )

    @property
    def _end(self) -> int:
        """The length up to the last sampled token."""
        last = self._stretches[-1][0]
        return len(last.prompt) + len(last.tokens)

    def _check_idle(self) -> None:
        if self._generating:
            raise RuntimeError("an episode is one sequence: await each generate before adding more to it")
