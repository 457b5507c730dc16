"""LoRA's factors get PEFT's gradients in every layout, and nothing else is trained."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader

from megarl.errors import MegarlError
from megarl.learner.checks import layout_problems
from megarl.models import read_architecture
from megarl.models.parallel import fewest_ranks
from megarl.weights.catalog import read_catalog
from tests.learner.cases import (
    GAIN,
    GENTLE,
    Job,
    assemble,
    make_batches,
    make_config,
    make_learner,
    make_trajectories,
    run,
    snapshot,
    stored,
    where,
    worst,
)
from tests.learner.test_gradients import named
from tests.support.models import FAMILIES
from tests.support.ranks import run_ranks
from tests.support.reference import Reference

pytestmark = pytest.mark.engines
slow = pytest.mark.slow
LORA = {"rank": 3, "alpha": 4.5}


def step_from_random_factors(job, folder):
    """Runs on each rank: exports the adapter before and after a step. B starts at 0, which would hide A."""
    import torch.distributed as dist

    from megarl.cluster.peers import Peers
    from megarl.models.boxes import Box
    from megarl.weights.adapter import export_adapter

    config, learner = job.config, make_learner(job.config)
    for piece in (piece for pieces in learner._adapters.checkpoint_tensors().values() for piece in pieces):
        if piece.key.endswith("lora_b"):
            values = torch.randn(piece.global_shape, generator=torch.Generator().manual_seed(len(piece.key)))
            shape = (1,) * piece.prepend_axis_num + piece.local_shape
            piece.data.copy_(0.1 * values[where(Box("", piece.global_offset, shape))].view(piece.local_shape))
    learner._adapters.merge()
    export = learner._architecture, config.lora, learner.factors(), Peers(dist.group.WORLD)
    export_adapter(folder / "before", config.model.path, *export)
    merged = snapshot(learner)
    metrics = learner.step(job.batch(job.batches[0], learner), 1)
    export_adapter(folder / "after", config.model.path, *export)
    return metrics, merged


def check(folder, tmp_path, lora=LORA, **sections):
    # Imported here, so that a GPU machine without PEFT can collect this folder.
    from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict

    config, reference = make_config(folder, lora=lora, **sections), Reference(folder)
    trajectories = make_trajectories(reference, read_architecture(folder), common=7)
    ranks, rehearsed = fewest_ranks(config.parallel), config.learner.backend == "transformer_engine"
    job = Job(config, [[trajectories]])
    results = run_ranks(
        ranks, step_from_random_factors, job, tmp_path, device=config.run.device, rehearsed=rehearsed
    )
    before, after = (load_file(tmp_path / each / "adapter_model.safetensors") for each in ("before", "after"))

    adapted = PeftModel.from_pretrained(reference.model, tmp_path / "before", is_trainable=True)
    assert not set_peft_model_state_dict(adapted, before).unexpected_keys
    reference.loss(trajectories, config, reference.logprobs(trajectories, config)).backward()
    gradients = {name: weight.grad for name, weight in adapted.named_parameters() if weight.requires_grad}
    expected = get_peft_model_state_dict(adapted, gradients, save_embedding_layers=False)
    assert expected.keys() == before.keys()
    # Where PEFT joins two matrices of the experts, B has zeros that are no parameters of ours.
    expected = {name: x * (before[name] != 0) for name, x in expected.items()}
    error, name = worst({name: (after[name] - before[name]) / -GAIN for name in before}, expected)
    print(f"gradient error {error:.1e}")
    assert error < max(2e-5, reference.family.tolerance), name
    assert [name for name, x in expected.items() if not x.any()] == []
    norm = torch.cat([x.flatten() for x in expected.values()]).double().norm()
    assert results[0][0]["train/grad_norm"] == pytest.approx(float(norm), rel=2e-5)

    merged = reference.family.published(adapted.merge_and_unload())
    torch.testing.assert_close(
        assemble([weights for _, weights in results], config), merged, rtol=0, atol=1e-6
    )
    return before


@pytest.mark.parametrize(
    "parallel",
    [
        {"tp": 2, "cp": 2, "ep": 2, "etp": 2},
        {"pp": 2, "vpp": 2},
        *(pytest.param({key: 2}, marks=slow) for key in ("tp", "pp", "cp", "ep", "etp")),
        pytest.param({"tp": 4, "ep": 4}, marks=slow),  # more ranks than key-value heads
    ],
    ids=named,
)
def test_the_factors_gradients_under_each_layout(model, tmp_path, parallel):
    learner = {"recompute": "pp" in parallel, "overlap_grad_reduce": "tp" in parallel}
    check(model("qwen3_moe"), tmp_path, parallel=parallel, learner=learner, algorithm={"kl_coef": 0.3})


@slow
@pytest.mark.parametrize("backend", ["torch", "transformer_engine"])
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "deepseek_v4"])  # which refuses it
def test_each_family_on_both_back_ends(model, tmp_path, family, backend):
    parallel = {"tp": 2} | ({"ep": 2} if FAMILIES[family].routed else {})
    check(model(family), tmp_path, parallel=parallel, learner={"backend": backend})


def test_only_the_targets_within_a_fused_layer_are_adapted(model, tmp_path):
    lora = LORA | {"targets": ["q_proj", "v_proj", "experts.*.up_proj"]}
    factors = check(model("qwen3_moe"), tmp_path, lora, parallel={"tp": 2})
    assert {name.split(".")[-3] for name in factors} == {"q_proj", "v_proj", "experts"}


def test_a_checkpoint_has_only_the_adapter_and_resumes_under_another_layout(model, tmp_path):
    folder = model("qwen3_moe")
    batches = make_batches(folder, steps=3)
    first, second = (
        Job(make_config(folder, lora=LORA, optimizer=GENTLE, parallel=parallel), batches)
        for parallel in ({"tp": 2, "etp": 2}, {"ep": 2})
    )
    _, whole = run(first, 2)
    run(dataclasses.replace(first, batches=batches[:2], save=tmp_path), 2)
    _, resumed = run(dataclasses.replace(second, batches=batches[2:], resume=tmp_path), 2)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-6)
    changed = {name for name, x in stored(first.config).items() if not torch.equal(x, whole[name])}
    assert changed and all("_proj" in name for name in changed)

    keys = FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    assert [key for key in keys if "lora_" not in key and "common_state" not in key] == []
    with pytest.raises(MegarlError, match="holds only a LoRA adapter"):
        read_catalog(tmp_path, read_architecture(folder))
    other = make_config(folder, lora=LORA | {"rank": 2})
    with pytest.raises(MegarlError, match=r"saved with lora\.rank: 3"):
        run(Job(other, [], resume=tmp_path), 1)


def trained_values(config):
    return sum(buffer.numel for each in make_learner(config)._models for buffer in each.buffers)


def test_the_base_has_no_gradient_buffer(model):
    folder = model("qwen3")
    [held] = run_ranks(1, trained_values, make_config(folder, lora={"rank": 1, "targets": ["o_proj"]}))
    assert 0 < held < 2000


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"lora": {"rank": 2, "targets": ["q_proj", "qkv"]}}, "'qkv' matches no matrix"),
        ({"lora": {"rank": 2, "targets": ["gate"]}}, "'gate' matches no matrix"),
        ({"lora": {"alpha": 2.0}}, "need a lora.rank"),
        ({"lora": {"rank": 2}, "learner": {"freeze": ["*norm*"]}}, "choose with lora.targets"),
        ({"lora": {"rank": 2}, "megatron": {"moe_shared_expert_overlap": True}}, "moe_shared_expert_overlap"),
    ],
)
def test_what_cannot_work_is_refused(model, sections, message):
    folder = model("qwen3_moe")
    assert message in " ".join(layout_problems(make_config(folder, **sections), read_architecture(folder), 1))
