"""The sampler, which turns one prompt into a scored group of responses.

A training group is made in two calls. `begin` tokenises the prompt and returns an empty `Generation` for each
response. `finish` has the servers extend those in place, and scores each one as it ends:

    |-------- begin -------|    |-------------- finish --------------|

              +-> Generation -> generate -> decode -> score -+
    Prompt ---+-> Generation -> generate -> decode -> score -+-> Group
              +-> Generation -> generate -> decode -> score -+

The calls are separate so that the caller holds the generations while they grow. A checkpoint saves them as
partial rollouts, and a resumed run passes them straight to `finish`. Weight syncs are not seen here:
`InferenceClient.complete` carries a generation through them.

`evaluate` takes the same path with the evaluation's sampling parameters, and builds no trajectories.
"""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from megarl.config.schema import Config
from megarl.data.files import Prompt
from megarl.data.order import sample_seed
from megarl.data.tokenizer import TooLong
from megarl.errors import MegarlError
from megarl.inference.balancer import ServerAffinity, Session
from megarl.inference.client import InferenceClient, Rejected
from megarl.inference.generation import Generation, RouteFormat, SamplingParams
from megarl.models import Architecture
from megarl.processes.tasks import gather_or_cancel
from megarl.records import Group
from megarl.rewards.scorer import Scorer
from megarl.rewards.scores import INFRASTRUCTURE, OK, RewardInput, Score
from megarl.sampling.limits import held_out_tokens, longest_prompt, replays_routes
from megarl.sampling.responses import EvalGroup, Response, ScoredResponse
from megarl.sampling.tokenizer import load_tokenizer

_HELD_OUT_REQUESTS = 1024  # in flight for each server; bounded because each takes a connection
_HELD_OUT_EPOCH = -1  # so that evaluation shares no seed with training


class Unscored(Exception):
    """Too few of a group's responses have a reward to compare them."""


class Sampler:
    """Generates and scores the responses to prompts, for training and for evaluation.

    Here a response is a single completion. `AgentSampler` makes it a whole episode, by overriding `_encode`,
    `_prompt_text` and `_respond`.
    """

    def __init__(
        self, config: Config, architecture: Architecture, model: Path, client: InferenceClient, scorer: Scorer
    ) -> None:
        self.counts = Counter[str]()  # of the scored training responses, by status
        self._config, self._architecture, self._client, self._scorer = config, architecture, client, scorer
        self._tokenizer = load_tokenizer(config, architecture, model)
        self._longest_prompt, self._limited_by = longest_prompt(config, architecture)
        self.training = SamplingParams(
            config.rollout.max_new_tokens,
            config.rollout.temperature,
            frozenset(self._tokenizer.stop_ids),
            RouteFormat.of(architecture) if replays_routes(config.rollout, architecture) else None,
        )

    async def start(self) -> None:
        await self._scorer.start()

    async def close(self) -> None:
        await self._scorer.close()

    def take_notices(self) -> list[str]:
        """Return the warnings that wait for the console, and forget them."""
        return self._scorer.notices.take()

    def begin(self, prompt: Prompt, seeds: Iterable[int]) -> list[Generation]:
        """Tokenise the prompt, and return an empty generation for each seed.

        Raises `Rejected` if the prompt cannot be tokenised, and `TooLong` if it leaves no room for a
        response.
        """
        try:
            ids = self._encode(prompt, self._longest_prompt)
        except MegarlError as error:  # Ending the run would not help: a resume would draw this prompt again.
            raise Rejected(str(error)) from None
        except TooLong as error:
            room = f"{self._limited_by} leaves {self._longest_prompt} beside rollout.max_new_tokens"
            raise TooLong(f"{error}, and {room}") from None
        return [Generation(ids, seed) for seed in seeds]

    async def finish(
        self, prompt: Prompt, epoch: int, generations: list[Generation], affinity: ServerAffinity
    ) -> Group:
        """Complete and score the generations, which may be partial rollouts, and return their group.

        A response that could not be scored gets `reward.failure_score`, or is left out if that is null.
        Raises `Unscored` if that leaves fewer than two responses (or none, in a group of one).
        """
        responses = await gather_or_cancel(
            self._respond(prompt, generation, self.training, affinity) for generation in generations
        )
        kept, detail = [], ""
        for scored, sequences in responses:
            self.counts[scored.score.status] += 1
            if sequences and (reward := self._reward(scored.score)) is not None:
                kept.append([replace(sequence, reward=reward) for sequence in sequences])
            else:
                detail = scored.score.detail
        if len(kept) < min(2, len(generations)):
            raise Unscored(detail)
        text = self._prompt_text(prompt, generations[0].prompt)
        return Group(prompt.id, epoch, text, [sequence for sequences in kept for sequence in sequences])

    async def evaluate(self, prompts: dict[int, Prompt]) -> list[EvalGroup]:
        """Sample and score `eval.samples` responses to each held-out prompt.

        `prompts` is keyed by row number. The seeds follow from that, and not from which worker has the row.
        """
        config, samples = self._config, self._config.eval.samples
        temperature = config.eval.temperature
        if temperature is None:
            temperature = config.rollout.temperature if samples > 1 else 0.0
        sampling = replace(
            self.training,
            max_new_tokens=held_out_tokens(config.eval, config.rollout),
            temperature=temperature,
            routes=None,
        )
        longest, _ = longest_prompt(config, self._architecture, training=False)
        requests = _HELD_OUT_REQUESTS * config.rollout.servers.total / config.rollout.workers
        prompt_slots = asyncio.Semaphore(math.ceil(requests / samples))

        async def evaluate_prompt(row: int, prompt: Prompt) -> EvalGroup:
            ids: list[int] = []
            responses, rejection, affinity = [], "", ServerAffinity(responses=samples)
            seeds = [sample_seed(config.run.seed, _HELD_OUT_EPOCH, row, n) for n in range(samples)]
            async with prompt_slots:
                with contextlib.suppress(TooLong, Rejected):  # The server has its own limit on length.
                    try:
                        ids = self._encode(prompt, longest)
                    except MegarlError as error:
                        rejection = str(error)
                    else:
                        responses = await gather_or_cancel(
                            self._respond(prompt, Generation(ids, seed), sampling, affinity) for seed in seeds
                        )
            source, scored = prompt.row.get("data_source"), [response.scored for response in responses]
            return EvalGroup(
                prompt.id, self._prompt_text(prompt, ids), prompt.label, source, scored, rejection
            )

        groups = await gather_or_cancel(evaluate_prompt(row, prompt) for row, prompt in prompts.items())
        if first := next((group.rejection for group in groups if group.rejection), None):
            self._scorer.notices.once(f"the evaluation leaves out {first}")
        return groups

    def _encode(self, prompt: Prompt, limit: int) -> list[int]:
        for doubt in self._tokenizer.doubts(prompt):
            self._scorer.notices.once(doubt)
        return self._tokenizer.encode(prompt, limit)

    def _prompt_text(self, prompt: Prompt, ids: list[int]) -> str:
        """The prompt as it is shown to people, in reports and sample files."""
        return self._tokenizer.decode(ids)

    def _reward(self, score: Score) -> float | None:
        """The reward to train on, or None to leave the response out of its group.

        A failure of infrastructure is not the policy's fault, so it never gets `reward.failure_score`.
        """
        if score.status in (OK, INFRASTRUCTURE):
            return score.value
        return self._config.reward.failure_score

    def _reward_input(
        self, prompt: Prompt, text: str, truncated: bool, prompt_ids: list[int], response_ids: list[int]
    ) -> RewardInput:
        """Gather what a reward function may ask for about one response."""
        templated = self._tokenizer.decode(prompt_ids, keep_special=True)
        still_reasoning = templated.rstrip().endswith("<think>") and "</think>" not in text
        if still_reasoning:  # The tag may be a special token, which `text` leaves out.
            still_reasoning = "</think>" not in self._tokenizer.decode(response_ids, keep_special=True)
        return RewardInput(
            prompt_id=prompt.id,
            prompt=prompt.content,
            response=text,
            label=prompt.label,
            row=prompt.row,
            truncated=truncated,
            prompt_ids=prompt_ids,
            response_ids=response_ids,
            templated_prompt=templated,
            still_reasoning=still_reasoning,
        )

    async def _respond(
        self, prompt: Prompt, generation: Generation, sampling: SamplingParams, affinity: ServerAffinity
    ) -> Response:
        """Generate one response to its end, and score it."""
        await self._client.complete(generation, sampling, Session(affinity))
        text = self._tokenizer.decode(generation.tokens)
        reward_input = self._reward_input(
            prompt, text, not generation.stopped, generation.prompt, generation.tokens
        )
        score = await self._scorer.score(reward_input)
        scored = ScoredResponse(
            text, len(generation.tokens), not generation.stopped, generation.versions[0], score
        )
        return Response(scored, [generation.trajectory(text, 0.0)] if sampling is self.training else [])
