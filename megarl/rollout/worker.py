"""The rollout worker, which does all the work that grows with the number of tokens.

It turns a prompt into a group (generate, score, filter, compute advantages) and puts that in the object
store. Later it packs a step's groups into batches. The controller only ever sees lengths and references.
"""

import asyncio
import contextlib
import copy
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from megarl.agents.rollout import AgentRollout
from megarl.agents.sandbox.loop import Reserve
from megarl.algorithms.advantages import with_advantages
from megarl.config.plugins import import_object
from megarl.config.schema import POLICY_POOL, Config
from megarl.data.files import Prompt
from megarl.data.order import sample_seed
from megarl.data.tokenizer import TooLong
from megarl.inference.balancer import ServerAffinity
from megarl.inference.client import InferenceClient, Rejected
from megarl.inference.generation import Generation
from megarl.models import Architecture
from megarl.processes.tasks import gather_or_cancel
from megarl.records import Batch, BatchLayout, Draw, DropReason, Endpoint, Group, Reference
from megarl.rewards.scorer import Scorer
from megarl.rewards.scores import FAILURES
from megarl.rollout.buffer import Entry
from megarl.rollout.metrics import WorkerCounts
from megarl.rollout.packing import GroupSizes, UpdatePlan, pack
from megarl.rollout.resume import Samples, read_samples, unscored, write_samples
from megarl.rollout.staleness import Drop
from megarl.rundir.samples import Example, example_of, expert_load, write_dump
from megarl.sampling.demonstrations import Demonstration
from megarl.sampling.function import FunctionRollout
from megarl.sampling.policy import Policy
from megarl.sampling.responses import EvalGroup
from megarl.sampling.rollouts import Rollout, SingleTurn
from megarl.sampling.sampler import Sampler, Unscored
from megarl.sampling.tokenizer import load_tokenizer


class Store(Protocol):
    """Where payloads live. One is freed when the last reference to it is."""

    def put[T](self, value: T) -> Reference[T]: ...

    async def get[T](self, reference: Reference[T]) -> T: ...


class Worker:
    """Makes groups from prompts, and batches from groups.

    Every method is async, so that the controller calls a local worker and a remote one alike.
    """

    def __init__(
        self, config: Config, architecture: Architecture, model: Path, store: Store, reserve: Reserve
    ) -> None:
        """`reserve` says how long to wait before creating an agent's sandbox."""
        self._config, self._architecture, self._model = config, architecture, model
        self._store, self._reserve = store, reserve
        self._started = asyncio.Event()
        self._unfinished: dict[Draw, list[Generation]] = {}

    async def start(self) -> None:
        """Load the tokenizer and the user's code. Requests wait until the first `resume`."""
        config = self._config
        self._client = InferenceClient(config.rollout, config.sync.pause)
        self._sampler = await start_sampler(
            config, self._architecture, self._model, self._client, self._reserve
        )
        self._user_filter: Callable[[Group], str | None] | None = (
            import_object(config.filter.function) if config.filter.function else None
        )
        self._started.set()

    async def close(self) -> None:
        """End the episodes under way, the reward's processes and the connections to servers."""
        await self._sampler.close()
        await self._client.close()

    async def pause(self) -> None:
        """Stop generation for a weight sync. Each response keeps the tokens that it has so far."""
        await self._client.pause()

    async def drain(self) -> None:
        """Cut off all requests until `resume`, and wait until their tokens are in the partial rollouts."""
        await self._client.drain()
        await self._sampler.teachers.finish()

    async def resume(self, version: int) -> None:
        """Send requests again, to servers that now have this policy version."""
        self._client.balancer.resume(version)
        self._sampler.teachers.resume()

    async def set_servers(self, servers: list[Endpoint], pool: str = POLICY_POOL) -> None:
        """Use these servers for the policy, or for a teacher. Requests to any other are sent again."""
        await self._started.wait()  # a teacher's servers may be up before this worker is
        client = self._client if pool == POLICY_POOL else self._sampler.teachers.clients[pool]
        client.balancer.set_servers(servers)

    async def counts(self) -> WorkerCounts:
        """This worker's running totals."""
        requests, responses = self._client.counts, self._sampler.counts
        return WorkerCounts(
            generated_tokens=requests.generated_tokens,
            reprefill_tokens=requests.reprefill_tokens,
            prefill_tokens=requests.prefill_tokens,
            retractions=requests.retractions,
            request_retries=requests.retries,
            generate_seconds=self._client.generating_seconds() / self._config.rollout.workers,
            scored_responses=responses.total(),
            reward_failures=Counter({status: responses[status] for status in FAILURES}),
        )

    async def notices(self) -> list[str]:
        """The warnings about rewards and agents since the last call."""
        return self._sampler.take_notices()

    async def collect(self, draw: Draw, prompt: Prompt, saved: Path | None) -> Entry | Drop:
        """Make one prompt's group, or say why it is dropped. `saved` holds its samples from a checkpoint."""
        try:
            group = await self._group(draw, prompt, saved)
        except TooLong as error:
            return Drop(draw, DropReason.TOO_LONG, str(error))
        except Rejected as error:
            return Drop(draw, DropReason.REJECTED, str(error))
        except Unscored as error:
            return Drop(draw, DropReason.REWARD_FAILED, str(error))
        if drop := self._filter(draw, group):
            return drop
        group = with_advantages(group, self._config.algorithm, self._config.rollout.max_new_tokens)
        return _entry(draw, group, self._store.put(group))

    async def evaluate(self, prompts: dict[int, Prompt], name: str) -> list[EvalGroup]:
        """Generate and score prompts of the held-out set of this name, which are given by row."""
        return await self._sampler.evaluate(prompts, name)

    async def demonstrate(self, prompts: dict[int, Prompt]) -> list[Entry]:
        """For SFT's held-out loss, the groups of those of these rows that have an answer and fit."""
        entries = []
        for row, prompt in prompts.items():
            with contextlib.suppress(TooLong, Rejected):
                group = await self._sampler.finish(
                    prompt, 0, self._sampler.begin(prompt, [0]), ServerAffinity()
                )
                entries.append(_entry(Draw(0, row, row), group, self._store.put(group)))
        return entries

    async def pack(
        self, groups: dict[int, Reference[Group]], plans: list[UpdatePlan], layout: BatchLayout, version: int
    ) -> list[Reference[Batch]]:
        """Pack one data-parallel rank's batch for each pipeline stage. Only their routes differ."""
        fetched = dict(zip(groups, await self._fetch(list(groups.values())), strict=True))
        top_k = self._architecture.top_k if self._sampler.training.routes else None

        def work() -> list[Reference[Batch]]:
            batches = pack(
                fetched, plans, layout, top_k, version, old_caches=self._config.sync.pause == "in_place"
            )
            return [self._store.put(batch) for batch in batches]

        return await asyncio.to_thread(work)

    async def examples(self, groups: list[Reference[Group]]) -> list[Example]:
        """A short example from each group, for the console."""
        return [example_of(group) for group in await self._fetch(groups)]

    async def expert_load(self, groups: list[Reference[Group]]) -> list[list[int]] | None:
        """The tokens routed to each expert, [MoE layers][experts], or None without routing replay."""
        return await asyncio.to_thread(expert_load, await self._fetch(groups), self._architecture.num_experts)

    async def dump(self, groups: list[Reference[Group]], labels: list[Any], path: Path) -> None:
        """Write every trajectory of these groups to a file of `samples/`."""
        routes = self._config.monitor.dump_routes
        await asyncio.to_thread(write_dump, path, await self._fetch(groups), labels, routes=routes)

    async def unfinished(self) -> dict[Draw, Reference[Samples]]:
        """Copies of the partial rollouts, for a checkpoint. Call `drain` first, or tokens are missed."""
        return {
            draw: self._store.put(copy.deepcopy(generations))
            for draw, generations in self._unfinished.items()
            if any(generation.tokens for generation in generations)
        }

    async def save(self, samples: dict[Path, Reference[Samples]]) -> None:
        """Write each prompt's samples to its file in a checkpoint."""
        for path, reference in samples.items():
            await asyncio.to_thread(write_samples, path, await self._store.get(reference))

    def _filter(self, draw: Draw, group: Group) -> Drop | None:
        """Apply dynamic sampling, and then the user's own filter."""
        rewards = [first.reward for first, *_ in group.episodes()]
        if self._config.filter.equal_rewards and len(set(rewards)) == 1:
            return Drop(
                draw, DropReason.EQUAL_REWARDS, f"all rewards are {rewards[0]:g}", statistics.fmean(rewards)
            )
        if self._user_filter and (detail := self._user_filter(group)):
            return Drop(draw, DropReason.FILTERED, str(detail), statistics.fmean(rewards))
        return None

    async def _group(self, draw: Draw, prompt: Prompt, saved: Path | None) -> Group:
        numbers = range(self._config.rollout.group_size)
        seeds = [sample_seed(self._config.run.seed, draw.epoch, draw.row, n) for n in numbers]
        samples = self._sampler.begin(prompt, seeds)
        if saved:
            restored = read_samples(saved)
            if isinstance(restored, Group):
                if not self._sampler.rollout.can_score_again:
                    return restored
                # The reward may have changed in ways that no digest shows: a service, a library, a data file.
                restored = unscored(restored)
            if restored[0].prompt == samples[0].prompt:  # or else its template has changed
                samples = restored
        self._unfinished[draw] = samples
        try:
            return await self._sampler.finish(prompt, draw.epoch, samples, ServerAffinity(draw, len(samples)))
        finally:
            del self._unfinished[draw]

    async def _fetch(self, references: Sequence[Reference[Group]]) -> list[Group]:
        return await gather_or_cancel(map(self._store.get, references))


def _entry(draw: Draw, group: Group, payload: Reference[Group]) -> Entry:
    """Summarise a group for the controller."""
    members, sizes = group.trajectories, GroupSizes.of(group)
    return Entry(
        draw=draw,
        payload=payload,
        oldest_version=min(int(t.versions[t.loss_mask].min()) for t in members),
        lengths=sizes.lengths,
        loss_tokens=sizes.loss_tokens,
        rewards=[t.reward for t in members if not t.branch],
        truncated=sum(t.truncated for t in members if not t.branch),
        prefixes=sizes.prefixes,
        scores=[t.scores for t in members if not t.branch],
    )


async def start_sampler(
    config: Config, architecture: Architecture, model: Path, client: InferenceClient, reserve: Reserve
) -> Sampler:
    """Start a sampler with the kind of rollout that the config asks for."""
    scorer = Scorer(config.reward, max(config.rollout.group_size, config.eval.samples))
    policy = Policy(config, architecture, load_tokenizer(config, architecture, model), client, scorer)
    rollout: Rollout = SingleTurn(policy)
    if config.agent.enabled:
        rollout = AgentRollout(policy, reserve)
    elif config.rollout.function:
        rollout = FunctionRollout(policy)
    sampler = Sampler(policy, Demonstration(policy) if config.sft else rollout, rollout)
    await sampler.start()
    return sampler
