import json
import math
import subprocess

import pytest

from megarl.models import read_architecture
from megarl.planning.memory import learner_memory
from megarl.planning.plan import make_plan
from tests.learner.cases import make_config, make_learner
from tests.support.models import make_model
from tests.support.ranks import run_ranks
from tests.support.recipes import NAMES, SHAPES, recipe_overrides
from tests.support.runs import MEGARL, write_job


@pytest.mark.parametrize("name", NAMES)
def test_every_shipped_config_has_a_plan_that_fits(name, tmp_path, moe_model):
    plan, job = make_plan(name, recipe_overrides(name, tmp_path, moe_model))
    assert plan.errors == []
    assert plan.prompts == 2
    if name in SHAPES:
        weights = sum(map(math.prod, job.architecture.hf_shapes.values()))
        assert weights / 1e9 == pytest.approx(SHAPES[name][1], rel=0.01)


def test_server_nodes_that_are_started_by_hand_need_no_slurm_section(tmp_path, moe_model):
    plan, _ = make_plan(str(write_job(tmp_path, moe_model)), ["cluster.server_nodes=1"])
    assert (plan.errors, plan.placement.server_nodes) == ([], 1)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("parallel.pp=1 cluster.learner_ranks=4", "the layout cannot fit: a learner rank needs"),
        ("rollout.servers.tp=1 cluster.gpu_memory_gib=60", "the servers cannot fit"),
        ("slurm.nodes=1", "the learner has 12 ranks, but slurm.nodes (1) leaves it 8 GPUs"),
        (
            "rollout.servers.tp=4 rollout.servers.count=1",
            "need 4 GPUs (1 x 4 on one node), but the learner leaves 4",
        ),
        ("run.device=cpu slurm.nodes=1", "the layout cannot fit: the run needs"),
    ],
)
def test_a_plan_says_what_cannot_fit(tmp_path, moe_model, overrides, expected):
    name = "qwen3-30b-a3b"
    plan, _ = make_plan(name, recipe_overrides(name, tmp_path, moe_model) + overrides.split())
    assert expected in "\n".join(plan.errors)


@pytest.mark.engines
def test_the_command_gives_json_for_a_good_config_and_a_bad_one(tmp_path, moe_model):
    def plan(*arguments):
        done = subprocess.run(
            [MEGARL, "plan", write_job(tmp_path, moe_model), *arguments], capture_output=True
        )
        return done.returncode, done.stdout.decode()

    code, text = plan("--json")
    assert (code, json.loads(text)["prompts"], json.loads(text)["errors"]) == (0, 12, [])
    code, text = plan("--json", "run.step=1")
    assert (code, json.loads(text)["errors"]) == (1, ["run.step is not a key; did you mean run.steps?"])
    assert plan()[1].endswith("as the model sees it:\n0=\n")
    assert not (tmp_path / "run").exists()


def measure(config):
    """(stage, bytes of weights, of gradients, of the optimizer's state) on this rank of a real learner."""
    learner = make_learner(config)
    weights = [weight for chunk in learner._chunks for weight in chunk.parameters()]
    state = 0
    for part in learner._optimizer.parts:
        part.init_state_fn(part.optimizer, part.config)
        for master, adam in part.optimizer.state.items():
            own_copy = master.nbytes if config.model.dtype != "float32" else 0
            state += own_copy + adam["exp_avg"].nbytes + adam["exp_avg_sq"].nbytes
    gradients = sum(weight.main_grad.nbytes for weight in weights if weight.requires_grad)
    return learner.stage, sum(weight.nbytes for weight in weights), gradients, state


@pytest.mark.engines
@pytest.mark.parametrize(
    ("family", "ranks", "sections"),
    [
        ("qwen3_moe", 4, {"parallel": {"tp": 2, "ep": 2}, "model": {"dtype": "bfloat16"}}),
        ("deepseek_v3", 4, {"parallel": {"tp": 2, "pp": 2, "etp": 2}}),
        ("llama", 4, {"parallel": {"pp": 2, "vpp": 2}, "learner": {"freeze": ["*.mlp.*"]}}),
    ],
)
def test_the_planned_bytes_are_a_real_learners(tmp_path, family, ranks, sections):
    config = make_config(make_model(family, tmp_path), **sections)
    measured = run_ranks(ranks, measure, config)
    for stage, planned in enumerate(learner_memory(config, read_architecture(tmp_path), ranks)):
        ours = [sizes for at, *sizes in measured if at == stage]
        mean = [sum(column) / len(ours) for column in zip(*ours, strict=True)]
        # The router's bias is a buffer, which the plan counts and `parameters` does not.
        assert mean == pytest.approx([planned.weights, planned.gradients, planned.optimizer], rel=1e-3)
