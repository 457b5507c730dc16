"""Skipped updates, the float16 scale and the learning rate, on real ranks."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megarl.errors import MegarlError
from tests.learner.cases import (
    GENTLE,
    Job,
    assemble,
    change,
    make_batches,
    make_config,
    make_learner,
    run,
    snapshot,
    stored,
    worst,
)
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.engines


def train_with_faults(job, faulty_steps):
    """In those steps one expert, which only the last rank has, gets an infinite gradient."""
    learner, metrics = make_learner(job.config), []
    weight = next(each for name, each in learner._chunks[0].named_parameters() if ".experts." in name)

    def spoil(gradient):
        if dist.get_rank() == dist.get_world_size() - 1 and len(metrics) + 1 in faulty_steps:
            weight.main_grad[0, 0] = math.inf

    weight.register_hook(spoil)
    for step, updates in enumerate(job.batches, 1):
        metrics.append(learner.step(job.batch(updates, learner), step))
    return metrics, snapshot(learner)


def with_faults(job, *faulty_steps):
    (metrics, first), (others, second) = run_ranks(2, train_with_faults, job, faulty_steps)
    np.testing.assert_equal(metrics, others)
    return metrics, assemble([first, second], job.config)


def make_job(folder, dtype, steps, **optimizer):
    config = make_config(folder, model={"dtype": dtype}, parallel={"ep": 2}, optimizer=GENTLE | optimizer)
    return Job(config, make_batches(folder, steps, lengths=(6, 9, 5), noise=0.0), microbatches=1)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_skipped_step_leaves_no_trace_in_weights_adam_or_schedule(model, dtype):
    scale = {"initial": 64.0, "minimum": 64.0}
    job = make_job(model("mixtral", num_hidden_layers=1), dtype, 3, warmup_steps=4, loss_scale=scale)
    metrics, weights = with_faults(job, 2)
    _, unbroken = with_faults(replace(job, batches=job.batches[::2]))
    torch.testing.assert_close(weights, unbroken, rtol=0, atol=0)
    assert [step["train/skipped_updates"] for step in metrics] == [0, 1, 0]
    assert [math.isfinite(step["train/grad_norm"]) for step in metrics] == [True, False, True]
    assert [step["train/lr"] for step in metrics] == pytest.approx([0.0125, 0.025, 0.025])


def test_the_scale_halves_after_its_hysteresis_and_doubles_after_its_window(model):
    scale = {"initial": 64.0, "minimum": 24.0, "hysteresis": 2, "window": 2}
    metrics, _ = with_faults(
        make_job(model("mixtral", num_hidden_layers=1), "float16", 8, loss_scale=scale), 1, 2, 3, 6
    )
    assert [step["train/loss_scale"] for step in metrics] == [64, 64, 32, 24, 24, 48, 48, 48]


def test_a_real_overflow_lowers_the_scale_until_updates_pass(model):
    job = make_job(model("mixtral", num_hidden_layers=1), "float16", 8, loss_scale={"initial": 2.0**21})
    metrics, weights = run(job, 2)
    assert metrics[0]["train/skipped_updates"] == 1 and metrics[-1]["train/skipped_updates"] == 0
    assert all(tensor.isfinite().all() for tensor in weights.values())


def test_the_scale_is_undone_once_and_before_clipping(model):
    folder = model("mixtral", num_hidden_layers=1)
    jobs = [
        make_job(folder, "float16", 1, lr=10.0, loss_scale={"initial": scale}) for scale in (16.0, 1024.0)
    ]
    ([low], first), ([high], second) = (run(job, 2) for job in jobs)
    assert low["train/grad_norm"] == pytest.approx(high["train/grad_norm"], rel=1e-3)
    assert low["train/grad_norm"] > GENTLE["clip_grad"]
    assert worst(change(first, jobs[0].config), change(second, jobs[0].config))[0] < 0.01


def test_too_many_skips_in_a_row_end_the_run(model):
    job = make_job(model("mixtral", num_hidden_layers=1), "float32", 6, max_skips=2)
    assert len(with_faults(job, 1, 2, 4, 5)[0]) == 6
    with pytest.raises(MegarlError, match=r"not finite in 3 updates in a row, and optimizer\.max_skips is 2"):
        with_faults(job, 2, 3, 4)


def test_a_step_without_loss_tokens_is_skipped_on_every_rank(model):
    job = make_job(model("mixtral", num_hidden_layers=1), "float32", 1, max_skips=0)
    masked = [replace(each, loss_mask=np.zeros_like(each.loss_mask)) for each in job.batches[0][0]]
    [metrics], weights = run(replace(job, batches=[[masked]]), 2)
    assert (metrics["train/skipped_updates"], metrics["train/grad_norm"]) == (1, 0)
    torch.testing.assert_close(weights, stored(job.config), rtol=0, atol=0)


def test_half_precision_keeps_loaded_weights_and_a_float32_router_bias(model):
    job = make_job(model("glm4_moe", num_hidden_layers=2), "bfloat16", 1, lr=0.0)
    _, weights = run(job, 2)
    assert not any(tensor.any() for tensor in change(weights, job.config).values())
    bias = weights["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert (bias != bias.bfloat16()).all()


def rates(settings, total):
    from megarl.config.learner import OptimizerConfig
    from megarl.learner.lr_schedule import learning_rate

    return [learning_rate(done, OptimizerConfig(**settings), total) for done in range(total + 2)]


@pytest.mark.parametrize(
    ("decay", "after_warmup"),
    [("constant", [8, 8, 8, 8, 8]), ("linear", [8, 6, 4, 2, 2]), ("cosine", [8, 6.5, 3.5, 2, 2])],
)
def test_learning_rate_schedules(decay, after_warmup):
    [got] = run_ranks(1, rates, {"lr": 8.0, "min_lr": 2.0, "warmup_steps": 2, "decay": decay}, 5)
    assert got == pytest.approx([4, 8, *after_warmup])
