"""Several updates in a row, and what a step reports."""

import numpy as np
import pytest
import torch

from megarl.errors import MegarlError
from megarl.models.parallel import fewest_ranks
from tests.learner.cases import (
    GENTLE,
    IDLE_EXPERT,
    Job,
    change,
    make_batches,
    make_config,
    make_learner,
    run,
    worst,
)
from tests.support.ranks import run_ranks
from tests.support.reference import Reference, published

pytestmark = pytest.mark.engines
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 2000}


@pytest.mark.parametrize(
    ("family", "dp", "parallel", "learner"),
    [
        ("qwen3_moe", 2, {}, {}),
        ("qwen3_moe", 2, {"tp": 2, "ep": 2}, OVERLAP),
        ("granitemoe", 2, {}, OVERLAP | {"recompute": True}),
        ("llama", 2, {"pp": 2, "vpp": 2}, OVERLAP),
    ],
    ids=["plain", "overlapped", "overlapped-tied", "overlapped-tied-stages"],
)
def test_three_steps_of_two_updates_follow_adamw(model, family, dp, parallel, learner):
    algorithm = {"updates_per_batch": 2, "proximal": "learner", "kl_coef": 0.1}
    config = make_config(
        model(family), parallel=parallel, learner=learner, optimizer=GENTLE, algorithm=algorithm
    )
    batches, reference = (
        make_batches(model(family), steps=3, updates=2, lengths=(6, 9, 14, 5)),
        Reference(model(family)),
    )
    norms = np.reshape(reference.train(batches, config), (3, 2))
    metrics, weights = run(Job(config, batches), dp * fewest_ranks(config.parallel))
    assert norms.max() > config.optimizer.clip_grad
    assert [step["train/grad_norm"] for step in metrics] == pytest.approx(norms.mean(1), rel=1e-4)
    error, name = worst(change(weights, config), change(published(reference.model), config))
    assert error < 1e-3, name  # the rounding of the weights themselves is 1e-4 of a change


@pytest.mark.parametrize(
    "parallel", [{}, {"tp": 2, "cp": 2}, {"pp": 2, "layers_per_stage": [1, 3], "ep": 2}], ids=str
)
def test_metrics_are_those_of_the_whole_batch(model, parallel):
    folder = model("glm4_moe")
    algorithm = {"aux_loss_coef": 0.01, "aggregation": "seq-mean-token-mean"}
    config = make_config(folder, parallel=parallel, algorithm=algorithm, learner={"peak_tflops": 2.0})
    [[trajectories]], reference = make_batches(folder, steps=1), Reference(folder)
    [metrics], _ = run(Job(config, [[trajectories]]), fewest_ranks(config.parallel))

    with torch.no_grad():
        logprobs, entropies, _ = zip(*(reference.forward(t, 0.7) for t in trajectories), strict=True)
        whole = reference.loss(trajectories, config).item()
    mask = np.concatenate([t.loss_mask[1:] for t in trajectories])
    gap = (torch.cat(logprobs).numpy() - np.concatenate([t.logprobs[1:] for t in trajectories]))[mask]
    fresh = np.concatenate([t.versions[1:] == 1 for t in trajectories])[mask]
    advantage = np.concatenate([[t.advantage] * (len(t.tokens) - 1) for t in trajectories])[mask]
    routes = np.concatenate([t.routes for t in trajectories])
    load = np.array([np.bincount(layer.ravel(), minlength=8) for layer in routes.swapaxes(0, 1)])
    expected = {
        "train/logprob_gap_max": abs(gap).max(),
        "train/logprob_gap_mean": abs(gap).mean(),
        "train/fresh_gap_max": abs(gap[fresh]).max(),
        "train/fresh_gap_mean": abs(gap[fresh]).mean(),
        "train/rollout_kl": (np.expm1(gap) - gap).mean(),
        "train/entropy": torch.cat(entropies).numpy()[mask].mean(),
        "train/clip_fraction": np.where(advantage > 0, np.exp(gap) > 1.2, np.exp(gap) < 0.8).mean(),
        "train/expert_load_max": (load.max(1) / load.mean(1)).mean(),
        "train/experts_idle": load[:, IDLE_EXPERT].size / load.size,
        "train/skipped_updates": 0,
        "perf/mfu": metrics["perf/tflops_per_rank"] / 2,
    }
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert metrics["train/loss"] + 0.01 * 3 * metrics["train/aux_loss"] == pytest.approx(whole, rel=1e-4)
    assert 0.1 < metrics["perf/peak_memory_gib"] < 16


def counted_flops(job):
    from torch.utils.flop_counter import FlopCounterMode

    def added_in_place(out, left, right, **unused):
        return 2 * left[0] * left[1] * right[1]

    learner = make_learner(job.config)
    batch = job.batch(job.batches[0], learner)
    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: added_in_place}) as counter:
        metrics = learner.step(batch, 1)
    # Only attention's products are batched.
    linear = sum(n for op, n in counter.get_flop_counts()["Global"].items() if "bmm" not in str(op))
    seconds = sum(update.tokens for update in batch.updates) / metrics["perf/train_tokens_per_second"]
    return metrics["perf/tflops_per_rank"] * seconds * 1e12, linear


def test_reported_flops_are_the_matrix_products_that_ran(model):
    folder = model("deepseek_v3")
    job = Job(make_config(folder), make_batches(folder, steps=1, lengths=(11, 11)))
    [(reported, linear)] = run_ranks(1, counted_flops, job)
    attention = 6 * (2 * 55) * 4 * 8 * (24 + 12)  # causal pairs, layers, heads, widths
    assert reported == pytest.approx(linear + attention)


def largest_tensor(job):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.largest = max(self.largest, result.numel())
            return result

    learner = make_learner(job.config)
    with Watch() as watch:
        learner.step(job.batch(job.batches[0], learner), 1)
    return watch.largest


@pytest.mark.parametrize("loss", ["grpo", "gspo"])
def test_no_tensor_has_the_size_of_tokens_by_vocabulary(model, loss):
    folder = model("qwen2", vocab_size=4096, num_hidden_layers=1)
    batches = make_batches(folder, steps=1, lengths=(256,) * 17, share=1.0)
    loss_tokens = sum(t.loss_mask.sum() for t in batches[0][0])
    job = Job(make_config(folder, algorithm={"loss": loss, "kl_coef": 0.1}), batches, microbatches=1)
    assert run_ranks(1, largest_tensor, job)[0] < loss_tokens * 4096 / 4


def gradient_elements(config):
    models = make_learner(config)._models
    return sum(
        buffer.grad_data.numel() for each in models for buffer in each.buffers + each.expert_parallel_buffers
    )


def test_frozen_weights_have_no_gradient_buffer(model):
    whole, frozen = (
        make_config(model("mixtral"), learner={"freeze": each}) for each in ([], ["*.experts.*"])
    )
    [all_elements], [fewer] = run_ranks(1, gradient_elements, whole), run_ranks(1, gradient_elements, frozen)
    assert all_elements - fewer == 4 * 8 * 3 * 40 * 48  # layers, experts, matrices, their shape


def test_a_users_loss_by_path_gives_the_gradient_of_its_built_in_twin(model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from megarl.algorithms.losses import gspo, sequence_level\n"
        "def unmarked(tokens, algorithm): return gspo(tokens, algorithm)\n"
        "@sequence_level\n"
        "def marked(tokens, algorithm): return gspo(tokens, algorithm)\n"
    )

    def weights(loss):
        return run(
            Job(make_config(model("qwen2"), algorithm={"loss": loss}), make_batches(model("qwen2"), 1)), 1
        )[1]

    torch.testing.assert_close(weights(f"{tmp_path}/mine.py:marked"), weights("gspo"), rtol=0, atol=0)
    with pytest.raises(MegarlError, match="needs the decorator"):
        weights(f"{tmp_path}/mine.py:unmarked")


def joined_views(lower_first):
    from megarl.learner.optimizer import _runs

    first, second = sorted(
        [torch.zeros(4), torch.zeros(4)], key=torch.Tensor.data_ptr, reverse=not lower_first
    )
    first += 1
    return [run.tolist() for run in _runs([first[2:], second[:3], first[:2]])]


@pytest.mark.parametrize("lower_first", [True, False])
def test_the_norm_is_summed_in_one_order_wherever_the_buffers_lie(lower_first):
    assert run_ranks(1, joined_views, lower_first) == [[[1, 1, 1, 1], [0, 0, 0]]]
