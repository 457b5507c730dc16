"""Shared prefixes: groups that fork at several depths, and span micro-batches, keep their gradient."""

from dataclasses import replace

import numpy as np
import pytest

from megarl.learner.checks import layout_problems
from megarl.learner.prefixes import shares_prefixes
from megarl.models import read_architecture
from megarl.models.blocks.attention import Attention
from megarl.models.parallel import fewest_ranks
from tests.learner.cases import GAIN, Job, change, make_batches, make_config, make_trajectories, run, worst
from tests.learner.test_gradients import EVERYTHING, named
from tests.support.reference import Reference

pytestmark = pytest.mark.engines
# A sequence's length, an earlier one, and how many of that one's tokens it begins with. The first twelve are
# a group, with forks within responses, an equal pair, and one that is another's prefix. The next group begins
# with the same system prompt, and the last sequence is alone.
FOREST = [
    *[(150, None, 0), (139, 0, 120), (133, 0, 120), (146, 0, 131), (128, 0, 120), (141, 1, 127)],
    *[(150, 0, 150), (137, 1, 120), (126, 2, 126), (135, 0, 120), (124, 0, 120), (122, 0, 120)],
    *[(31, 0, 9), (26, 12, 17), (40, 12, 17), (19, 12, 17), (23, 13, 20), (28, 12, 17), (12, None, 0)],
]


def forest(reference, architecture):
    trajectories = make_trajectories(reference, architecture, lengths=[n for n, _, _ in FOREST])
    rng = np.random.default_rng(1)
    for each, (_, parent, common) in zip(trajectories, FOREST, strict=True):
        if parent is not None:
            each.tokens[:common] = trajectories[parent].tokens[:common]
            if each.routes is not None:
                each.routes[: common - 1] = trajectories[parent].routes[: common - 1]
        exact = reference.forward(each, 0.7)[0].detach().numpy()
        each.logprobs[1:] = (exact + 0.3 * rng.normal(size=len(exact))) * each.loss_mask[1:]
    return trajectories


@pytest.fixture(scope="module")
def expected():
    """Each model's trajectories and their gradient, which no layout changes."""
    return {}


def check_forest(expected, folder, parallel, backend="torch", **learner):
    architecture = read_architecture(folder)
    algorithm = EVERYTHING if architecture.moe_layers else {"kl_coef": 0.3, "loss": "gspo"}
    config = make_config(
        folder, parallel=parallel, algorithm=algorithm, learner={"backend": backend} | learner
    )
    if folder not in expected:
        trajectories = forest(reference := Reference(folder), architecture)
        expected[folder] = trajectories, reference.gradients(trajectories, config)
    trajectories, gradients = expected[folder]
    [metrics], weights = run(Job(config, [[trajectories]], microbatches=2), fewest_ranks(config.parallel))
    error, name = worst({name: x / -GAIN for name, x in change(weights, config).items()}, gradients)
    share = metrics["train/computed_tokens"] / sum(length - 1 for length, _, _ in FOREST)
    print(f"gradient error {error:.1e}, computing {share:.2f} of the tokens")  # as in docs/learner.md
    assert error < 1e-5, name
    assert share < 0.6


@pytest.mark.parametrize("backend", ["torch", "transformer_engine"])
def test_the_gradient_across_tensor_context_and_expert_ranks(expected, model, backend):
    check_forest(expected, model("qwen3_moe"), {"tp": 2, "cp": 2, "ep": 4}, backend, recompute=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "transformer_engine"])
@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        *(("deepseek_v3", each) for each in ({}, {"tp": 2}, {"cp": 2}, {"ep": 2}, {"pp": 2, "vpp": 2})),
        ("deepseek_v3", {"tp": 2, "cp": 2, "pp": 2, "ep": 2, "etp": 2}),
        *(
            ("qwen3_moe", each)
            for each in ({"pp": 2}, {"cp": 4}, {"tp": 2, "cp": 2, "pp": 2, "vpp": 2, "ep": 4})
        ),
        ("llama", {"tp": 2, "cp": 2}),
    ],
    ids=lambda value: named(value) if isinstance(value, dict) else value,
)
def test_the_gradient_in_the_matrix_of_layouts(expected, model, family, parallel, backend):
    check_forest(expected, model(family), parallel, backend, recompute=len(parallel) > 1)


def test_sharing_changes_no_metric_but_the_computed_tokens(model):
    folder = model("qwen3_moe")
    # All four begin with six equal tokens, but the last has routes of its own.
    batches = make_batches(folder, 1, lengths=(11, 11, 11, 11), common=6)
    configs = (
        make_config(folder, algorithm=EVERYTHING, learner={"share_prefixes": x}) for x in (None, False)
    )
    shared, unshared = (run(Job(config, batches, microbatches=1), 1)[0][0] for config in configs)
    assert shared.pop("train/computed_tokens") == 10 + 4 + 4 + 10
    assert unshared.pop("train/computed_tokens") == 40
    names = [name for name in unshared if name.startswith("train/")]
    assert {"train/aux_loss", "train/route_mismatch", "train/expert_load_max"} < set(names)
    assert {x: shared[x] for x in names} == pytest.approx({x: unshared[x] for x in names}, rel=1e-4, abs=1e-9)


class Indexed(Attention):
    unshareable = "indexed attention"


def test_what_rules_sharing_out_switches_the_default_off_and_refuses_true(model):
    folder = model("llama")
    plain = read_architecture(folder)
    indexed = replace(
        plain, layers=((Indexed(**vars(plain.layers[0][0])), plain.layers[0][1]), *plain.layers[1:])
    )
    deterministic = {"run": {"device": "cuda"}, "megatron": {"deterministic_mode": True}}
    assert shares_prefixes(make_config(folder), plain)
    for architecture, sections, need in [
        (indexed, {}, "a model without indexed attention"),
        (plain, deterministic, "megatron.deterministic_mode: false"),
    ]:
        assert not shares_prefixes(make_config(folder, **sections), architecture)
        problems = layout_problems(
            make_config(folder, learner={"share_prefixes": True}, **sections), architecture, 1
        )
        assert any(f"learner.share_prefixes needs {need}" in problem for problem in problems)
