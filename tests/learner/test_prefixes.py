import pytest

from tests.learner.cases import Job, make_batches, make_config, make_learner
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.engines


def rows(job):
    learner = make_learner(job.config)
    [inputs] = learner._prepare(job.batch(job.batches[0], learner).updates[0], first=True)
    return inputs.tokens.shape[1]


def test_a_prefix_is_shared_only_while_its_routes_are_equal_too(model):
    config = make_config(folder := model("qwen3_moe"), learner={"share_prefixes": True})
    batches = make_batches(folder, 1, lengths=(11, 11, 11, 11), common=6)
    assert run_ranks(1, rows, Job(config, batches, microbatches=1)) == [10 + 4 + 4 + 10]
