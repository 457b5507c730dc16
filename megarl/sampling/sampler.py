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

What happens in between is the `Rollout`'s to decide; the picture shows the single turn. `evaluate` takes the
same path with the evaluation's sampling parameters, and builds no trajectories.
"""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from megarl.data.files import Prompt
from megarl.data.order import sample_seed
from megarl.data.tokenizer import TooLong
from megarl.errors import MegarlError
from megarl.inference.balancer import ServerAffinity
from megarl.inference.client import Rejected
from megarl.inference.generation import Generation, RouteFormat, SamplingParams
from megarl.processes.tasks import gather_or_cancel
from megarl.records import Group
from megarl.sampling.limits import held_out_tokens, longest_prompt, replays_routes
from megarl.sampling.policy import Policy
from megarl.sampling.responses import EvalGroup, Response
from megarl.sampling.rollouts import Attempt, Rollout
from megarl.sampling.teachers import Teachers

_HELD_OUT_REQUESTS = 1024  # in flight for each server; bounded because each takes a connection
_HELD_OUT_EPOCH = -1  # so that evaluation shares no seed with training


class Unscored(Exception):
    """Too few of a group's responses have a reward to compare them."""


class Sampler:
    """Makes the groups of responses to prompts, for training and for evaluation."""

    def __init__(self, policy: Policy, rollout: Rollout, held_out_rollout: Rollout) -> None:
        """The two rollouts are one, except in SFT, which evaluates by generating."""
        config, architecture = policy.config, policy.architecture
        self.counts = Counter[str]()  # of the scored training responses, by status
        self.rollout, self.teachers = rollout, Teachers(config)
        self._policy, self._held_out_rollout = policy, held_out_rollout
        self._config, self._architecture, self._scorer = config, architecture, policy.scorer
        self._longest_prompt, self._limited_by = longest_prompt(config, architecture)
        self.training = SamplingParams(
            config.rollout.max_new_tokens,
            config.rollout.temperature,
            frozenset(policy.tokenizer.stop_ids),
            RouteFormat.of(architecture) if replays_routes(config.rollout, architecture) else None,
            top_p=config.rollout.top_p,
            top_k=min(config.rollout.kept_tokens, architecture.vocab_size),
            keeps_sets=config.rollout.kept_tokens > 0,
            stop=tuple(config.rollout.stop),
        )

    async def start(self) -> None:
        await self._scorer.start()
        await self.rollout.start()

    async def close(self) -> None:
        await self.rollout.close()
        await self.teachers.close()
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
            ids = self.rollout.encode(prompt, self._longest_prompt)
        except MegarlError as error:  # Ending the run would not help: a resume would draw this prompt again.
            raise Rejected(str(error)) from None
        except TooLong as error:
            room = f"{self._limited_by} leaves {self._longest_prompt} beside rollout.max_new_tokens"
            raise TooLong(str(error) if self._config.sft else f"{error}, and {room}") from None
        return [Generation(ids, seed) for seed in seeds]

    async def finish(
        self, prompt: Prompt, epoch: int, generations: list[Generation], affinity: ServerAffinity
    ) -> Group:
        """Complete and score the generations, which may be partial rollouts, and return their group.

        A response that could not be scored gets `reward.failure_score`, or is left out if that is null.
        Raises `Unscored` if that leaves fewer than two responses (or none, in a group of one).
        """
        responses = await gather_or_cancel(
            self._respond(Attempt(prompt, generation, self.training, affinity, training=True))
            for generation in generations
        )
        kept, detail = [], ""
        for scored, sequences in responses:
            self.counts[scored.score.status] += 1
            if sequences and (reward := self._policy.training_reward(scored.score)) is not None:
                kept.append(
                    [replace(sequence, reward=reward, scores=scored.score.parts) for sequence in sequences]
                )
            else:
                detail = scored.score.detail
        if len(kept) < min(2, len(generations)):
            raise Unscored(detail)
        text = self.rollout.prompt_text(prompt, generations[0].prompt)
        return Group(prompt.id, epoch, text, [sequence for sequences in kept for sequence in sequences])

    async def evaluate(self, prompts: dict[int, Prompt], name: str | None = None) -> list[EvalGroup]:
        """Sample and score `eval.samples` responses to each prompt of the held-out set of this name.

        `prompts` is keyed by row number. The seeds follow from that, and not from which worker has the row.
        """
        config, rollout = self._config.for_set(name), self._held_out_rollout
        samples = config.eval.samples
        temperature = config.eval.temperature
        if temperature is None:
            temperature = config.rollout.temperature if samples > 1 else 0.0
        sampling = replace(
            self.training,
            max_new_tokens=held_out_tokens(config.eval, config.rollout),
            temperature=temperature,
            routes=None,
            top_p=config.eval.top_p,
            top_k=config.eval.top_k,
            keeps_sets=False,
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
                        ids = rollout.encode(prompt, longest)
                    except MegarlError as error:
                        rejection = str(error)
                    else:
                        responses = await gather_or_cancel(
                            rollout(
                                Attempt(prompt, Generation(ids, seed), sampling, affinity, training=False)
                            )
                            for seed in seeds
                        )
            source, scored = prompt.row.get("data_source"), [response.scored for response in responses]
            return EvalGroup(
                prompt.id, rollout.prompt_text(prompt, ids), prompt.label, source, scored, rejection
            )

        groups = await gather_or_cancel(evaluate_prompt(row, prompt) for row, prompt in prompts.items())
        if first := next((group.rejection for group in groups if group.rejection), None):
            self._scorer.notices.once(f"the evaluation leaves out {first}")
        return groups

    async def _respond(self, attempt: Attempt) -> Response:
        """Make one response, and at once have its teacher score it, while the others are still generated."""
        scored, sequences = await self.rollout(attempt)
        return Response(
            scored, await self.teachers.score(attempt.prompt, sequences, attempt.affinity.priority)
        )
