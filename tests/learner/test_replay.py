"""What the live routers do, seen through hooks."""

from collections import defaultdict

import numpy as np
import pytest

from megarl.errors import MegarlError
from tests.learner.cases import Job, assemble, change, make_batches, make_config, make_learner, run, snapshot
from tests.support.ranks import run_ranks
from tests.support.reference import Reference

pytestmark = pytest.mark.engines


def watch_routers(job):
    """For each Hugging Face layer, the [tokens, experts] map that its router dispatched in each call."""
    learner, seen = make_learner(job.config), defaultdict(list)
    for router in learner._routers:
        calls = seen[(router.layer_number - 1) // 2]
        router.register_forward_hook(lambda _, inputs, outputs, calls=calls: calls.append(outputs[1].numpy()))
    metrics = learner.step(job.batch(job.batches[0], learner), 1)
    return dict(seen), metrics, snapshot(learner)


def as_map(routes):
    return (routes[:, :, None] == np.arange(8)).any(1)


def test_every_router_dispatches_exactly_the_forced_routes_and_still_learns(model):
    folder = model("deepseek_v3")
    # The reference model's routers exist beside the trained ones, and must get none of these routes.
    config = make_config(folder, parallel={"pp": 2, "vpp": 2}, algorithm={"kl_coef": 0.1})
    [[trajectories]] = batches = make_batches(folder, 1, lengths=(9, 6, 14, 9))
    results = run_ranks(2, watch_routers, Job(config, batches, microbatches=4))
    seen = results[0][0] | results[1][0]
    changes = change(assemble([weights for *_, weights in results], config), config)
    assert sorted(seen) == [1, 2, 3]
    for index, layer in enumerate(sorted(seen)):
        np.testing.assert_equal(seen[layer], [as_map(each.routes[:, index]) for each in trajectories])
        assert changes[f"model.layers.{layer}.mlp.gate.weight"].abs().max() > 0.1
    assert results[0][1]["train/route_mismatch"] > 0.5


def test_the_mismatch_is_the_share_of_routes_that_the_router_would_not_choose(model):
    folder = model("deepseek_v3", num_hidden_layers=2)  # one router, so that no replay changes its input
    [[trajectories]], reference = make_batches(folder, 1), Reference(folder)
    own = np.concatenate([reference.forward(each, 1.0, initial=True)[2][0][1] for each in trajectories])
    forced = np.concatenate([each.routes[:, 0] for each in trajectories])
    config = make_config(folder, parallel={"tp": 2}, learner={"recompute": True})
    [metrics], _ = run(Job(config, [[trajectories]]), 2)
    assert metrics["train/route_mismatch"] == pytest.approx(
        (as_map(forced) & ~as_map(own)).sum() / forced.size
    )


def test_missing_routes_are_an_error_and_not_a_reason_to_choose(model):
    job = Job(make_config(model("qwen3_moe")), make_batches(model("qwen3_moe"), 1, replay=False))
    with pytest.raises(MegarlError, match="replay_routes is on, but a micro-batch came without routes"):
        run(job, 1)


def test_padding_goes_to_distinct_experts_in_turn(model):
    folder = model("qwen3_moe", num_hidden_layers=1)
    # Under CP each sequence of 1 position is padded to 4, so rank 1 has only padding.
    config = make_config(folder, parallel={"cp": 2, "ep": 2}, learner={"share_prefixes": False})
    job = Job(config, make_batches(folder, 1, lengths=(2,) * 8), 1)
    [dispatched] = run_ranks(2, watch_routers, job)[1][0][0]
    assert dispatched.sum(1).tolist() == [2] * 16
    assert dispatched.sum(0).tolist() == [4] * 8
