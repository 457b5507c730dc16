"""The pipeline's idle share and the groups that cross nodes, and the recipes by those figures."""

import pytest

from megarl.config.learner import ParallelConfig
from megarl.job.plan import make_plan
from megarl.planning.pipeline import idle_share
from megarl.planning.topology import rank_groups
from tests.support.ranks import run_ranks
from tests.support.recipes import SHAPES, recipe_overrides


@pytest.fixture
def plan_of(tmp_path):
    return lambda name, overrides="": make_plan(
        name, recipe_overrides(name, tmp_path, None) + overrides.split()
    )


def idle(job, mean_length=4000):
    return idle_share(job.config, job.architecture, job.ranks, mean_length)


@pytest.mark.parametrize("name", SHAPES)
def test_a_recipe_keeps_its_gpus_busy(plan_of, name):
    plan, job = plan_of(name, "cluster.gpu_memory_gib=79.6")  # what an H100 really has
    assert idle(job) < 0.2
    assert plan.errors + plan.warnings == []  # so no group that fits in a node crosses one
    assert 3 * plan.server_tokens >= plan.step_tokens  # the queue sends a step in three waves at most
    assert job.config.slurm.signal_seconds >= 600 + plan.checkpoint_bytes / 5e9


def test_the_idle_share_follows_the_number_of_micro_batches(plan_of):
    deep = "parallel.tp=2 parallel.pp=16 cluster.learner_ranks=512"
    # Each of 16 replicas packs 64 sequences of 3,900 tokens into 16 micro-batches of 16,384.
    assert idle(plan_of("deepseek-v3", deep)[1], 3900) == pytest.approx(15 / (15 + 16))
    assert idle(plan_of("deepseek-v3", f"{deep} algorithm.updates_per_batch=2")[1], 3900) == pytest.approx(
        15 / (15 + 8)
    )
    # The interleaved schedule rounds them up to 32, and halves the wait.
    assert idle(plan_of("deepseek-v3", f"{deep} parallel.vpp=2")[1], 3900) == pytest.approx(7.5 / (7.5 + 32))


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("tp=2 pp=3 ep=4", ["parallel.ep group of ranks 4, 5, 6, 7 would fit"]),  # on 2 nodes of 6 ranks
        ("tp=4 pp=3 ep=2", ["parallel.tp group of ranks 4, 5, 6, 7 would fit"]),
        ("tp=2 pp=2 ep=2", []),
    ],
)
def test_a_group_that_crosses_a_node_for_no_reason_is_warned_of(plan_of, layout, expected):
    overrides = " ".join(f"parallel.{word}" for word in layout.split())
    plan, _ = plan_of("qwen3-30b-a3b", f"{overrides} cluster.learner_ranks=12 slurm.nodes=3")
    assert len(plan.warnings) == len(expected)
    assert all(part in warning for part, warning in zip(expected, plan.warnings, strict=True))


def megatrons_groups(layouts):
    """The groups that `initialize_model_parallel` makes, from generators built as it builds them."""
    import inspect

    from megatron.core.parallel_state import RankGenerator, initialize_model_parallel

    order, results = inspect.signature(initialize_model_parallel).parameters["order"].default, []
    for p, ranks in layouts:
        dense = RankGenerator(p.tp, 1, ranks // (p.tp * p.cp * p.pp), p.pp, p.cp, order)
        experts = RankGenerator(p.etp, p.ep, ranks // (p.etp * p.ep * p.pp), p.pp, 1, order)
        results.append(
            {"tp": dense.get_ranks("tp"), "etp": experts.get_ranks("tp"), "ep": experts.get_ranks("ep")}
        )
    return results


@pytest.mark.engines
def test_the_groups_are_megatrons():
    layouts = [
        (ParallelConfig(tp=2, pp=3, ep=4), 12),
        (ParallelConfig(tp=4, cp=2, pp=2, ep=4, etp=2), 32),
        (ParallelConfig(tp=3, pp=2, ep=2, etp=3), 36),
    ]
    ours = [
        {kind: list(map(list, groups)) for kind, groups in rank_groups(*each).items()} for each in layouts
    ]
    assert run_ranks(1, megatrons_groups, layouts) == [ours]
