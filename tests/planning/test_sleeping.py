"""What a colocated learner holds on the fake device while it sleeps."""

import pytest

from megarl.planning.phases import LEARNER_SCRATCH
from megarl.records import Resident
from tests.rehearsal.fake_device import fake_rank
from tests.rehearsal.fake_process import run_on_fake_gpu
from tests.rehearsal.memory_trace import memory
from tests.rehearsal.recipe_rank import build_learner, full_batch, recipe_job
from tests.support.recipes import write_shapes

pytestmark = [pytest.mark.engines, pytest.mark.slow, pytest.mark.needs("compiler")]


def held_in_each_state(job):
    held = {}
    with fake_rank(0, job.ranks):
        learner = build_learner(job)
        for step in (1, 2):  # the second shows that it can train again
            learner.step(full_batch(job, len(learner.layout.stage_layers[0]), 1), step)
            for resident in (Resident.WEIGHTS, Resident.NOTHING, Resident.EVERYTHING):
                learner.keep(resident)
                memory.take_peak()
                held[resident] = memory.take_peak().bytes
    return held


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("qwen3-30b-a3b-one-node", []),
        ("qwen3-30b-a3b-one-node", ["optimizer.offload=true"]),
        ("qwen3-30b-a3b-lora", []),
    ],
)
def test_a_sleeping_learner_holds_under_two_gib(tmp_path, recipe, overrides):
    held = run_on_fake_gpu(held_in_each_state, recipe_job(recipe, write_shapes(recipe, tmp_path), overrides))
    print({state.name: round(size / 2**30, 2) for state, size in held.items()})
    assert held[Resident.NOTHING] < LEARNER_SCRATCH < held[Resident.WEIGHTS] < held[Resident.EVERYTHING]
