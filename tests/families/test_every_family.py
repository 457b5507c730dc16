"""The matrix that each family in this folder goes through. tests/models and tests/weights have the rest."""

from dataclasses import replace

import pytest
import torch

from megarl.learner.checks import layout_problems
from megarl.models import read_architecture
from tests.end_to_end import oracle
from tests.learner.cases import GENTLE, Job, change, make_batches, make_config, run, worst
from tests.learner.test_gradients import EVERYTHING, check, named
from tests.support.models import FAMILIES
from tests.support.runs import read_samples, train, write_job
from tests.weights.files import assert_same, tensors_in

pytestmark = [pytest.mark.engines, pytest.mark.slow]
TOLERANCE = 3e-5
BACKENDS = pytest.mark.parametrize("backend", ["torch", "transformer_engine"])
DENSE = [{}, {"tp": 2}, {"pp": 2}, {"cp": 2}, {"tp": 2, "cp": 2, "pp": 2, "vpp": 2}]
ROUTED = [{"ep": 2}, {"etp": 2}, {"tp": 2, "cp": 2, "pp": 2, "ep": 2, "etp": 2}, {"cp": 4, "ep": 4}]


def cases(of):
    """A parameter for each family, and each case that `of(family)` lists."""
    return [
        pytest.param(name, case, id=f"{name}-{named(case)}")
        for name, family in FAMILIES.items()
        for case in of(family)
    ]


def loss_terms(family):
    return EVERYTHING if FAMILIES[family].routed else {"kl_coef": 0.3}


@BACKENDS
@pytest.mark.parametrize(
    ("family", "parallel"), cases(lambda family: [*DENSE, *ROUTED * family.routed, *family.layouts])
)
def test_the_gradient_under_each_layout(model, family, parallel, backend):
    """Routes are replayed, except on one rank. A layout that the family cannot take must be refused."""
    folder, learner = model(family), {"backend": backend, "recompute": len(parallel) > 1}
    if why := FAMILIES[family].refused_layout(parallel):
        config = make_config(folder, parallel=parallel, learner=learner)
        assert any(why in problem for problem in layout_problems(config, read_architecture(folder), 8))
        return
    replay = {"data": {"replay": bool(parallel)}, "rollout": {"replay_routes": bool(parallel)}}
    check(
        folder,
        tolerance=TOLERANCE,
        parallel=parallel,
        learner=learner,
        algorithm=loss_terms(family),
        **replay,
    )


@BACKENDS
@pytest.mark.parametrize(("family", "changes"), cases(lambda family: family.variants))
def test_the_gradient_of_each_variant(model, family, changes, backend):
    check(model(family, **changes), tolerance=TOLERANCE, parallel={"tp": 2}, learner={"backend": backend})


@BACKENDS
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_without_shared_prefixes(model, family, backend):
    learner = {"share_prefixes": False, "backend": backend}
    check(model(family), tolerance=TOLERANCE, learner=learner, parallel={"cp": 2})


@pytest.mark.parametrize("family", FAMILIES)
def test_shared_prefixes_keep_the_gradient_or_are_refused(model, family):
    folder, learner = model(family), {"share_prefixes": True}
    architecture = read_architecture(folder)
    if kinds := [block.unshareable for block in architecture.distinct_blocks if block.unshareable]:
        assert kinds[0] in " ".join(layout_problems(make_config(folder, learner=learner), architecture, 1))
    else:
        check(folder, tolerance=TOLERANCE, learner=learner, data={"common": 7}, packing={"microbatches": 1})


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_resumes_exactly_and_under_another_layout(model, tmp_path, family):
    folder = model(family)
    batches = make_batches(folder, steps=2)
    saved, other = (
        Job(make_config(folder, optimizer=GENTLE, parallel=parallel), batches)
        for parallel in (FAMILIES[family].divides | ({"ep": 2} if FAMILIES[family].routed else {}), {"pp": 2})
    )
    _, weights = run(saved, 2)
    run(replace(saved, batches=batches[:1], save=tmp_path), 2)
    same, moved = (run(replace(job, batches=batches[1:], resume=tmp_path), 2)[1] for job in (saved, other))
    torch.testing.assert_close(same, weights, rtol=0, atol=0)
    error, name = worst(change(moved, saved.config), change(weights, saved.config))
    assert error < 1e-3, name


@pytest.mark.parametrize("family", FAMILIES)
def test_three_steps_agree_with_the_server_and_with_transformers(model, tmp_path, family):
    """A small gap proves its load, its sync and its layers at once."""
    # With this epsilon a step follows the gradient. Larger steps would amplify rounding in a delta net.
    folder, adam = model(family), {"lr": 0.05, "eps": 1.0, "clip_grad": 100.0}
    sections = {"rollout": {"temperature": 0.7}, "algorithm": {"entropy_coef": 0.05}, "optimizer": adam}
    lines = train(write_job(tmp_path, folder, run={"steps": 3}, **sections))
    steps = [line for line in lines if line["step"]]
    assert len(steps) == 3
    for line in steps:
        assert line["train/logprob_gap_max"] < 1e-4
        assert line["train/grad_norm"] > 0.01  # so each step has weights to send
        assert ("train/route_mismatch" in line) == FAMILIES[family].routed
        assert line.get("train/route_mismatch", 0) < 0.01

    export = tmp_path / "run/hf"
    expected, _ = oracle.train(
        folder, read_samples(export.parent), temperature=0.7, entropy_coef=0.05, **adam
    )
    moved, error = (oracle.difference(expected, oracle.load(each)) for each in (folder, export))
    print(
        family, f"gap {max(line['train/logprob_gap_max'] for line in steps):.1e}, update {error / moved:.1e}"
    )
    assert error < 1e-4 * moved
    source, exported = tensors_in(folder), tensors_in(export)
    assert exported.keys() == source.keys()
    carried = source.keys() - FAMILIES[family].trained(source).keys()
    assert_same({name: exported[name] for name in carried}, {name: source[name] for name in carried})
