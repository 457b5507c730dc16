import itertools
import json
import math
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemReader

from megarl.errors import DamagedFile, MegarlError
from megarl.models import read_architecture
from megarl.weights.formats.torch_dist import read_tensors
from tests.learner.cases import (
    GENTLE,
    Job,
    change,
    make_batches,
    make_config,
    make_learner,
    run,
    snapshot,
    worst,
)
from tests.support.ranks import run_ranks
from tests.weights.files import flip_a_bit

pytestmark = pytest.mark.engines
SCHEDULE = GENTLE | {"warmup_steps": 1, "decay": "cosine", "loss_scale": {"initial": 256.0, "window": 3}}


def make_job(folder, **sections):
    config = make_config(folder, run={"steps": 4}, optimizer=SCHEDULE, **sections)
    return Job(config, make_batches(folder, steps=4))


def without_times(metrics):
    return [{key: value for key, value in step.items() if key.startswith("train/")} for step in metrics]


@pytest.mark.parametrize(("dtype", "stop"), [("float32", 2), ("float16", 2), ("bfloat16", 0)])
def test_a_resumed_run_continues_bit_for_bit(model, tmp_path, dtype, stop):
    sections = {"model": {"dtype": dtype}, "parallel": {"ep": 2}, "algorithm": {"kl_coef": 0.1}}
    job = make_job(model("glm4_moe", num_hidden_layers=2), **sections)
    metrics, weights = run(job, 2)
    run(replace(job, batches=job.batches[:stop], save=tmp_path), 2)
    resumed_metrics, resumed = run(replace(job, batches=job.batches[stop:], resume=tmp_path), 2)
    assert without_times(resumed_metrics) == without_times(metrics[stop:])
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "freeze", "saved", "loaded"),
    [
        ("deepseek_v3", [], {"tp": 2, "ep": 2}, {"pp": 2, "vpp": 2}),
        ("granitemoe", [], {"pp": 2}, {"tp": 2, "etp": 2}),  # tied, and the vocabulary gains padding
        ("qwen3_moe", ["*.embed_tokens.*", "model.layers.[01].*"], {"pp": 2}, {}),
        ("granitemoe", [], {}, {"tp": 2}),  # data parallelism cuts Adam's state in the middle of rows
    ],
    ids=["experts", "tied", "frozen-stage", "data-parallel"],
)
def test_a_run_continues_under_another_layout(model, tmp_path, family, freeze, saved, loaded):
    first, second = (
        make_job(model(family), parallel=each, learner={"freeze": freeze}) for each in (saved, loaded)
    )
    _, weights = run(first, 2)
    run(replace(first, batches=first.batches[:2], save=tmp_path), 2)
    _, resumed = run(replace(second, batches=second.batches[2:], resume=tmp_path), 2)
    error, name = worst(change(resumed, first.config), change(weights, first.config))
    assert error < 1e-3, name
    keys = FileSystemReader(tmp_path).read_metadata().state_dict_metadata.keys()
    model_keys = {key for key in keys if not key.startswith(("optimizer.", "common_state"))}
    assert model_keys == read_architecture(model(family)).megatron_tensors.keys()


def test_a_run_continues_on_another_number_of_data_parallel_ranks(model, tmp_path):
    """Small buckets cut most weights among the ranks, and three ranks cut them elsewhere than two."""
    job = make_job(model("glm4_moe"), learner={"overlap_grad_reduce": True, "bucket_size": 2000})
    _, weights = run(job, 1)
    run(replace(job, batches=job.batches[:2], save=tmp_path), 3)
    stored = FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    assert any(chunk.offsets[-1] for key in stored if "exp_avg" in key for chunk in stored[key].chunks)
    _, resumed = run(replace(job, batches=job.batches[2:], resume=tmp_path), 2)
    error, name = worst(change(resumed, job.config), change(weights, job.config))
    assert error < 1e-3, name


def check_every_range(shape):
    from megarl.learner.adam_state import boxes_of_range

    elements = torch.arange(math.prod(shape)).view(shape)
    for start, stop in itertools.combinations_with_replacement(range(elements.numel() + 1), 2):
        boxes = list(boxes_of_range(start, stop, shape))
        parts = [elements[tuple(slice(a, a + n) for a, n in zip(*box, strict=True))] for box in boxes]
        assert [int(x) for part in parts for x in part.flatten()] == list(range(start, stop))
        assert len(boxes) < 2 * len(shape) and all(part.numel() for part in parts)


@pytest.mark.parametrize("shape", [(5,), (4, 3), (3, 1), (3, 2, 4)], ids=str)
def test_a_flat_range_is_cut_into_few_boxes_in_order(shape):
    run_ranks(1, check_every_range, shape)


def errors_of_damaged_checkpoints(job, folder):
    learner = make_learner(job.config)
    learner.step(job.batch(job.batches[0], learner), 1)
    learner.save(folder)
    file, messages = folder / "learner.json", []
    values = json.loads(file.read_text())
    frozen = values["settings"] | {"learner.freeze": ["lm_head.weight"]}
    (data,) = folder.glob("*.distcp")
    data.write_bytes(data.read_bytes()[:1000])
    for text in ("{", *map(json.dumps, (values | {"version": 9}, values | {"settings": frozen}, values))):
        file.write_text(text)
        with pytest.raises(MegarlError) as caught:
            learner.load(folder)
        messages.append(str(caught.value))
    return messages


def test_a_damaged_or_foreign_checkpoint_is_named(model, tmp_path):
    [messages] = run_ranks(1, errors_of_damaged_checkpoints, make_job(model("qwen3")), tmp_path)
    causes = ["cannot read", "version 9", "saved with learner.freeze", "__0_0.distcp is truncated"]
    for message, cause in zip(messages, causes, strict=True):
        assert cause in message and str(tmp_path) in message


def load_with_a_flipped_bit(job, folder):
    learner = make_learner(job.config)
    learner.step(job.batch(job.batches[0], learner), 1)
    learner.save(folder)
    if dist.get_rank() == 0:
        moments = read_tensors(folder, ("optimizer.",)).values()
        flip_a_bit(next(c for tensor in moments for c in tensor.chunks if c.file.name == "__1_0.distcp"))
    dist.barrier()
    with pytest.raises(DamagedFile) as caught:
        learner.load(folder)
    return str(caught.value)


def test_every_rank_refuses_a_flipped_bit_in_adams_state(model, tmp_path):
    for message in run_ranks(2, load_with_a_flipped_bit, make_job(model("qwen3")), tmp_path):
        assert "__1_0.distcp is damaged" in message


def train_while_saving(job, folder):
    learner = make_learner(job.config)
    batches = [job.batch(updates, learner) for updates in job.batches]
    learner.step(batches[0], 1)
    learner.save(folder, background=True)
    learner.step(batches[1], 2)
    unbroken = snapshot(learner)
    assert learner.finish_save(block=True)
    learner.load(folder)
    learner.step(batches[1], 2)
    return all((a == b).all() for (_, a), (_, b) in zip(unbroken, snapshot(learner), strict=True))


def test_a_background_save_holds_the_state_at_its_start(model, tmp_path):
    job = make_job(model("qwen3_moe"), parallel={"ep": 2})
    assert run_ranks(2, train_while_saving, job, tmp_path) == [True, True]


def save_without_the_package(job, folder):
    sys.modules["nvidia_resiliency_ext"] = None  # importing it now fails, on this rank alone
    train_while_saving(job, folder)


def test_a_background_save_names_the_package_it_lacks(model, tmp_path):
    with pytest.raises(MegarlError, match="nvidia-resiliency-ext"):
        run_ranks(1, save_without_the_package, make_job(model("qwen3")), tmp_path)
    assert not list(tmp_path.iterdir())
