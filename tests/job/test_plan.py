import json
import math
import re
import subprocess

import pytest
import torch

from megarl.cli.plan import show_plan
from megarl.cli.slurm import prepare_array
from megarl.errors import ConfigError
from megarl.job.plan import make_plan
from megarl.models import read_architecture
from megarl.planning.host import checkpoint_bytes
from megarl.planning.memory import learner_memory
from tests.learner.cases import make_config, make_learner
from tests.support.models import FAMILIES, make_model
from tests.support.needs import require
from tests.support.ranks import run_ranks
from tests.support.recipes import NAMES, SHAPES, recipe_overrides
from tests.support.runs import MEGARL, ROOT, write_job


@pytest.mark.parametrize("name", NAMES)
def test_every_shipped_config_has_a_plan_that_fits(name, tmp_path, moe_model):
    if name == "agent-sandbox":
        require("bubblewrap")
    plan, job = make_plan(name, recipe_overrides(name, tmp_path, moe_model))
    assert plan.errors + plan.warnings == []
    assert plan.prompts == 2
    if name in SHAPES:
        weights = sum(map(math.prod, job.architecture.hf_shapes.values()))
        assert weights / 1e9 == pytest.approx(SHAPES[name][1], rel=0.01)
        family = FAMILIES[SHAPES[name][0]]
        with torch.device("meta"):
            model = family.build(family.hf_config(family.config_json(SHAPES[name][2])))
        tensors = model.state_dict(keep_vars=True)
        distinct = {id(tensor): tensor for tensor in family.trained(tensors).values()}  # a tied pair is one
        assert weights == sum(tensor.numel() for tensor in distinct.values())


def test_one_node_also_fits_with_an_offloaded_optimizer_and_one_large_server(tmp_path, moe_model):
    name, changes = "qwen3-30b-a3b-one-node", ["optimizer.offload=true", "rollout.servers={count: 1, tp: 8}"]
    plan, job = make_plan(name, recipe_overrides(name, tmp_path, moe_model) + changes)
    assert (plan.errors, job.ranks, set(plan.phase_bytes)) == ([], 8, {"generate", "train", "sync"})


def test_server_nodes_that_are_started_by_hand_need_no_slurm_section(tmp_path, moe_model):
    plan, _ = make_plan(str(write_job(tmp_path, moe_model)), ["cluster.server_nodes=1"])
    assert (plan.errors, plan.placement.server_nodes) == ([], 1)


def test_prompts_that_the_run_would_drop_are_an_error_only_if_none_is_left(tmp_path, moe_model):
    job = str(write_job(tmp_path, moe_model))
    assert "every prompt measured is longer" in make_plan(job, ["data.max_prompt_tokens=1"])[0].errors[0]
    with pytest.raises(ConfigError, match="every prompt measured is longer"):
        prepare_array(job, ["data.max_prompt_tokens=1"], [])
    turns = [{"role": "user", "content": "1"}, {"role": "user", "content": "2"}]
    with (tmp_path / "train.jsonl").open("a") as file:
        file.write("\n" + json.dumps({"prompt": turns, "label": "3"}))
    plan, _ = make_plan(job, [])
    assert plan.errors == []
    assert "will drop 1 of the 13 prompts measured" in plan.warnings[0]


def test_the_text_shows_each_figure(tmp_path, capsys):
    show_plan(*make_plan("deepseek-v3", recipe_overrides("deepseek-v3", tmp_path, None)))
    text = capsys.readouterr().out
    assert (
        "up to 3.5 GiB of tensors in a node's memory" in text
    )  # each rank stages an eighth of the embedding
    assert "Checkpoint 8.5 TiB; up to 25.6 TiB on disk" in text  # 671 billion weights of 14 bytes, thrice
    assert re.search(r"holds [\d,]{7,9} tokens; a step needs 524,352 on each server", text)
    assert "idle for 10% of a step, at a mean length of 4,100" in text
    assert "A GPU has 80.0 GiB, of which 8.0 GiB is kept as headroom" in text


def test_a_checkpoints_planned_size_is_that_of_a_stored_ones_tensors():
    from torch.distributed.checkpoint import FileSystemReader

    stored = ROOT / "tests/checkpoint/format-1"
    entries = FileSystemReader(stored / "run/checkpoints/step_000002").read_metadata().state_dict_metadata
    tensors = [entry for entry in entries.values() if hasattr(entry, "size")]
    size = sum(math.prod(entry.size) * entry.properties.dtype.itemsize for entry in tensors)
    assert checkpoint_bytes(make_config(""), read_architecture(stored / "model")) == size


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
