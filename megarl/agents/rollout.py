"""The rollout for agents, in which a response is a whole episode."""

import asyncio
import contextlib
import functools
import json
import os
import socket
from collections.abc import AsyncIterator
from dataclasses import replace

from megarl.agents.gateway import demands
from megarl.agents.gateway.episodes import Episode, EpisodeStore
from megarl.agents.gateway.server import Gateway
from megarl.agents.gateway.tools import ToolParser
from megarl.agents.gateway.trie import TurnTrie
from megarl.agents.gateway.turns import Turns
from megarl.agents.loops import AgentLoop, InfrastructureError
from megarl.agents.sandbox.loop import Reserve, SandboxLoop
from megarl.data.files import Prompt
from megarl.errors import MegarlError
from megarl.inference.balancer import Session
from megarl.rewards.failures import Streak
from megarl.rewards.function import choice_for
from megarl.rewards.scores import ERROR, INFRASTRUCTURE, OK, PENALISED, Score
from megarl.rundir.folder import RunFolder
from megarl.sampling.limits import longest_sequence
from megarl.sampling.policy import Policy
from megarl.sampling.responses import Response, ScoredResponse
from megarl.sampling.rollouts import Attempt, Rollout

FIRST_BACKOFF_SECONDS = 1.0


class AgentRollout(Rollout):
    """Runs an agent against the gateway, and returns each episode's sequences and score.

    The `Generation` of an episode only gives it a seed, and stays empty. So a checkpoint has nothing of an
    unfinished episode, which begins again on a resume.
    """

    def __init__(self, policy: Policy, reserve: Reserve) -> None:
        super().__init__(policy)
        config, client, scorer = policy.config, policy.client, policy.scorer
        self._config, self._notices = config, scorer.notices
        self._failed = RunFolder(config.run.dir).failed / f"{socket.gethostname()}-{os.getpid()}.jsonl"
        self.store = EpisodeStore(client.balancer.serving.seconds)
        self._reserve, self._episode_slots = reserve, asyncio.Semaphore(config.agent.concurrency)
        self._running: set[asyncio.Task[Response]] = set()
        self._streak, self._last_failure = Streak(config.reward.max_failures_in_a_row, scorer.group_size), ""
        parser = ToolParser(
            config.agent.tool_parser, policy.tokenizer, config.run.device, policy.architecture.replies
        )
        turns = Turns(config.agent, policy.tokenizer, parser, client, scorer.notices)
        self._gateway = Gateway(config.agent.gateway, config.model.path, self.store, turns)

    async def start(self) -> None:
        config, url = self._config, await self._gateway.start()
        self._loop: AgentLoop
        if config.agent.function:
            from megarl.agents.function import FunctionLoop  # only this needs `openai`

            self._loop = FunctionLoop(config.agent, url, config.model.path)
        else:
            self._loop = SandboxLoop(
                config.agent, config.data, url, config.model.path, self._reserve, self._notices
            )

    async def close(self) -> None:
        """Cancel the running episodes, and return when every sandbox has been deleted."""
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        await self._gateway.close()
        self._loop.close()

    def encode(self, prompt: Prompt, limit: int) -> list[int]:
        """No tokens: the agent makes its own messages, and the gateway tokenises them."""
        return []

    def prompt_text(self, prompt: Prompt, ids: list[int]) -> str:
        content = prompt.content
        return (
            content if isinstance(content, str) else "\n".join(str(m.get("content") or "") for m in content)
        )

    async def __call__(self, attempt: Attempt) -> Response:
        attempt.affinity.survives_sync = True
        # A task of its own, so that `close` can cancel it and wait for its clean-up.
        task = asyncio.create_task(self._respond_and_count(attempt))
        self._running.add(task)
        task.add_done_callback(self._running.remove)
        return await task

    async def _respond_and_count(self, attempt: Attempt) -> Response:
        """Run and score one episode, and end the run if too many in a row have failed."""
        prompt, ticket, failed = attempt.prompt, next(self._streak.tickets), False
        try:
            async with self._episode_slots:
                episode, score = await self._run_episode(attempt)
            response = await self._score_episode(prompt, episode, score)
            # A penalty or a `reward.failure_score` must not hide an agent that never works.
            unscored = response.scored.score.status != OK
            failed = (unscored and not episode.ran_out) or not episode.sampled_tokens
            if unscored and attempt.training:
                await asyncio.to_thread(self._keep_transcript, prompt, response.scored)
        finally:
            self._streak.note(ticket, prompt.id, failed)
        if failed:
            self._last_failure = response.scored.score.detail
        if length := self._streak.fatal_length:
            streak = f"{length} episodes in a row failed (reward.max_failures_in_a_row)"
            raise MegarlError(f"{streak}: the agent {self._last_failure}")
        return response

    async def _run_episode(self, attempt: Attempt) -> tuple[Episode, Score | None]:
        """Run the agent, beginning again after a failure of infrastructure, up to `agent.retries` times."""
        prompt, seed, training = attempt.prompt, attempt.generation.seed, attempt.training
        longest, _ = longest_sequence(self._config, self.policy.architecture, training=training)
        for retry in range(self._config.agent.retries + 1):
            if retry:
                await asyncio.sleep(FIRST_BACKOFF_SECONDS * 2 ** min(retry - 1, 6))
            episode = Episode(
                attempt.sampling, longest, seed, Session(attempt.affinity), TurnTrie() if training else None
            )
            try:
                return episode, await self._loop.run(prompt, functools.partial(self._access, episode))
            except InfrastructureError as error:
                failure = Score(None, INFRASTRUCTURE, f"could not be run: {error}")
            finally:
                if episode.fault:
                    raise episode.fault
        return episode, failure

    @contextlib.asynccontextmanager
    async def _access(self, episode: Episode) -> AsyncIterator[Episode]:
        """Open the episode at the gateway for the block, and raise `TimeoutError` after `agent.timeout`.

        The clock is the balancer's, which stands still during a weight sync and while there is no server.
        """
        seconds = self._config.agent.timeout
        with self.store.holding(episode, seconds):
            async with self.policy.client.balancer.time_limit(episode.session, seconds):
                yield episode
            await episode.finalize()

    def _blamed(self, episode: Episode, score: Score) -> Score:
        """A failed episode's score, as a penalty if the failure follows from what the policy did."""
        if score.status != ERROR or not episode.last_exchange:
            return score
        flaw = "left no room for another" if episode.ran_out else demands.flaw(*episode.last_exchange)
        if not flaw:
            return score
        detail = f"{score.detail}, after a reply that {flaw}"
        if self._config.agent.penalty is None:
            self._notices.once("some episodes fail after a flawed reply; agent.penalty would train on those")
            return replace(score, detail=detail)
        return Score(None, PENALISED, detail)

    def _keep_transcript(self, prompt: Prompt, scored: ScoredResponse) -> None:
        line = {"prompt_id": prompt.id, "status": scored.score.status, "detail": scored.score.detail}
        self._failed.parent.mkdir(parents=True, exist_ok=True)
        with self._failed.open("ab", buffering=0) as file:  # one write, so that lines do not mingle
            file.write(json.dumps(line | {"version": scored.version} | scored.transcript).encode() + b"\n")

    async def _score_episode(self, prompt: Prompt, episode: Episode, score: Score | None) -> Response:
        """Settle the episode's score and collect its sequences.

        `score` is the agent's or the judge's. With None, `reward.function` scores the last reply.
        """
        sequences = episode.trie.sequences(episode.truncated) if episode.trie else []
        last = episode.last
        if last and episode.ran_out and score and score.status == ERROR:
            # The agent gave up after a request was refused for length. Score it as far as it got if there
            # is a reward function: leaving it out would spare the policy for being long-winded.
            score = None if choice_for(self._config.reward, prompt.row) else score
        if not last and (score is None or score.status == OK):
            score = Score(None, ERROR, "ended without any reply from the gateway")
        if score is None:
            assert last is not None
            score = await self.policy.score(
                prompt, episode.last_reply, episode.truncated, last.prompt, last.tokens
            )
        elif score.status != OK:
            score = self._blamed(episode, replace(score, detail=f"on prompt {prompt.id!r} {score.detail}"))
            self._notices.failed("the agent", "agent", score)
        scored = ScoredResponse(
            episode.last_reply,
            episode.sampled_tokens,
            episode.truncated,
            last.versions[-1] if last else None,
            score,
            episode.transcript(),
        )
        decode = self.policy.tokenizer.decode
        # A sequence's text runs from its first trained token to its end.
        with_text = [replace(t, text=decode(t.tokens[t.loss_mask.argmax() :].tolist())) for t in sequences]
        return Response(scored, with_text)
