"""One learner rank of a GPU recipe, at full size on the fake device, with its memory traced."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megarl.job.preflight import Job, check_job
from megarl.learner.prefixes import shares_prefixes
from megarl.planning.memory import RankMemory, learner_memory
from megarl.records import Batch, Microbatch, Update
from tests.rehearsal import read_back
from tests.rehearsal.fake_device import fake_rank
from tests.rehearsal.fake_process import run_on_fake_gpu
from tests.rehearsal.memory_trace import Peak, memory


@dataclass(frozen=True)
class RankTrace:
    """What one rank was planned to need, and what it allocated."""

    planned: RankMemory
    build: Peak
    steps: list[Peak]
    reads: list[Counter[str]]  # for each step, how often each line read from the device

    @property
    def peak(self) -> Peak:
        return max(self.build, *self.steps, key=lambda peak: peak.bytes)

    @property
    def activations(self) -> int:
        """All that the last step's peak holds beyond the parts that the plan counts exactly."""
        planned = self.planned
        return self.steps[-1].bytes - planned.weights - planned.gradients - planned.optimizer - planned.copies


def recipe_job(recipe: str, model: Path, overrides: Sequence[str] = ()) -> Job:
    """`model` needs only a config. DeepEP has no stand-in, so `alltoall` takes its place."""
    settings = [f"model.path={model}", "data.train=unread.jsonl", "learner.dispatcher=alltoall", *overrides]
    return check_job(recipe, settings, inputs=False)


def trace_rank(job: Job, stage: int, expert_load: float = 1.0) -> RankTrace:
    """Take two steps on a rank of this pipeline stage: Adam's moments are allocated at the end of the first.

    `stage` may count from the end. The rank's experts get `expert_load` times an even share of the tokens.
    """
    return run_on_fake_gpu(_two_steps, job, stage % job.config.parallel.pp, expert_load)


def build_learner(job: Job, expert_load: float = 1.0) -> Any:
    """Call it inside `fake_rank`."""
    from megarl.learner.learner import Learner

    config = job.config
    own_tokens = config.learner.max_tokens_per_microbatch // config.parallel.tp // config.parallel.cp
    read_back.supply_stage_shapes([own_tokens, 1, job.architecture.hidden_size])
    read_back.supply_expert_loads(expert_load)
    return Learner(config, job.architecture, load=lambda shards: None)  # fake weights have no values


def full_batch(job: Job, stage_layers: int, microbatches: int) -> Batch:
    """Full micro-batches, with a loss token for every row. `stage_layers` counts those with a router.

    With shared prefixes they hold one prompt. Each sequence has half the rows, and each CP rank at least
    eight responses, so that attention's calls are as full as they can be.
    """
    size, architecture = job.config.learner.max_tokens_per_microbatch, job.architecture
    lengths, rows, loss_mask = (
        np.array([size // 2, size // 4, size // 4], np.int32),
        None,
        np.ones(size, bool),
    )
    if shares_prefixes(job.config, architecture):
        response = size // (16 * job.config.parallel.cp)
        prompt, rest = np.split(np.arange(size, dtype=np.int32), [size // 2 - response])
        paths = [np.append(prompt, each) for each in rest.reshape(-1, response)]
        lengths, rows = np.array([len(path) for path in paths], np.int32), np.concatenate(paths)
        loss_mask = np.diff(np.maximum.accumulate(rows), prepend=-1) > 0
    tokens = len(loss_mask)
    integers, floats = np.zeros(tokens, np.int32), np.zeros(tokens, np.float32)
    route_type = np.min_scalar_type(architecture.num_experts - 1)
    microbatch = Microbatch(
        lengths=lengths,
        tokens=integers,
        targets=integers,
        loss_mask=loss_mask,
        logprobs=floats,
        advantages=floats,
        staleness=integers,
        routes=np.zeros((tokens, stage_layers, architecture.top_k), route_type),
        episode_tokens=lengths,
        rows=rows,
    )
    totals = tokens * microbatches, size * microbatches, len(lengths) * microbatches
    return Batch([Update([microbatch] * microbatches, *totals)])


def _two_steps(job: Job, stage: int, expert_load: float) -> RankTrace:
    from megarl.learner import pipeline

    config, rollout = job.config, job.config.rollout
    forward_backward, steps, reads = pipeline.forward_backward, [], []
    with fake_rank(stage * job.ranks // config.parallel.pp, job.ranks):
        learner = build_learner(job, expert_load)
        build, layout = memory.take_peak(), learner.layout
        # A step of the longest responses is put on the device, but only its first micro-batches are run.
        step_tokens = rollout.prompts_per_step * rollout.group_size * rollout.max_new_tokens
        held = step_tokens // layout.data_ranks // layout.max_tokens
        # The schedule holds most from the second micro-batch after its warm-up.
        fewest = layout.microbatch_multiple
        steady = config.parallel.pp * 3 if config.parallel.vpp else config.parallel.pp - stage + 1
        for step, (prepared, run) in enumerate([(fewest, fewest), (max(held, steady), steady)], start=1):
            vars(pipeline)["forward_backward"] = lambda models, inputs, loss, run=run: forward_backward(
                models, inputs[:run], loss
            )
            read_back.reads.clear()
            learner.step(full_batch(job, len(layout.stage_layers[stage]), prepared), step)
            steps.append(memory.take_peak())
            reads.append(read_back.reads.copy())
    return RankTrace(learner_memory(config, job.architecture, job.ranks)[stage], build, steps, reads)
