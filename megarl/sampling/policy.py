"""What a rollout has to work with: the policy's tokenizer and servers, and the reward."""

from dataclasses import replace

from megarl.config.schema import Config
from megarl.data.files import Prompt
from megarl.data.tokenizer import Tokenizer
from megarl.inference.balancer import Session
from megarl.inference.client import InferenceClient
from megarl.inference.generation import Generation, SamplingParams
from megarl.models import Architecture
from megarl.rewards.function import choice_for
from megarl.rewards.scorer import Scorer
from megarl.rewards.scores import INFRASTRUCTURE, OK, PENALISED, RewardInput, Score
from megarl.sampling.stop_strings import next_stretch, tokens_until


class Policy:
    """Generates from token ids and scores responses. Weight syncs and failing servers are not seen here."""

    def __init__(
        self,
        config: Config,
        architecture: Architecture,
        tokenizer: Tokenizer,
        client: InferenceClient,
        scorer: Scorer,
    ) -> None:
        self.config, self.architecture, self.tokenizer = config, architecture, tokenizer
        self.client, self.scorer = client, scorer

    def encode(self, prompt: Prompt, limit: int) -> list[int]:
        """The templated prompt's ids. Raises `TooLong` if they are more than `limit`."""
        for doubt in self.tokenizer.doubts(prompt):
            self.scorer.notices.once(doubt)
        return self.tokenizer.encode(prompt, limit)

    async def generate(self, generation: Generation, sampling: SamplingParams, session: Session) -> None:
        """Extend the generation to its end: a stop token, the token that ends a stop string, or the limit."""
        if not sampling.stop:
            return await self.client.complete(generation, sampling, session)
        searched = 0
        while not (count := tokens_until(sampling.stop, generation.tokens, searched, self.tokenizer)):
            if generation.finished(sampling):
                return
            searched = len(generation.tokens)
            until = min(searched + next_stretch(searched), sampling.max_new_tokens)
            await self.client.complete(generation, replace(sampling, max_new_tokens=until), session)
        generation.stop_after(count)

    async def score(
        self, prompt: Prompt, text: str, truncated: bool, prompt_ids: list[int], response_ids: list[int]
    ) -> Score:
        """Score one response with the row's reward. In distillation a row without one scores 0."""
        if self.config.teacher.pools and not choice_for(self.config.reward, prompt.row):
            return Score(0.0)
        templated = self.tokenizer.decode(prompt_ids, keep_special=True)
        still_reasoning = templated.rstrip().endswith("<think>") and "</think>" not in text
        if still_reasoning:  # The tag may be a special token, which `text` leaves out.
            still_reasoning = "</think>" not in self.tokenizer.decode(response_ids, keep_special=True)
        reward_input = RewardInput(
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
        return await self.scorer.score(reward_input)

    def training_reward(self, score: Score) -> float | None:
        """The reward to train on, or None to leave the response out of its group.

        A failure of infrastructure is not the policy's fault, so it never gets `reward.failure_score`.
        """
        if score.status in (OK, INFRASTRUCTURE):
            return score.value
        return self.config.agent.penalty if score.status == PENALISED else self.config.reward.failure_score
