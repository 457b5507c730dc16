"""Configs and batches for the learner's tests, and the code that each rank runs. It imports no Megatron."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from megarl.config.schema import Config
from megarl.models import read_architecture
from megarl.records import Batch, Microbatch, Trajectory, Update

# With this optimizer the first update is -GAIN x the gradient, so the weights show its size too.
GAIN = 1024.0
PROBE = {"lr": GAIN * 1e9, "eps": 1e9, "clip_grad": 0.0}
# With this one several updates stay small, and still follow the gradient's size.
GENTLE = {"lr": 0.05, "eps": 0.1, "weight_decay": 0.1, "clip_grad": 0.5}
LENGTHS = (6, 9, 14, 2, 22, 10, 8, 41, 13)
IDLE_EXPERT = 5


def make_config(folder, **sections):
    defaults = {
        "run": {"dir": "unused", "device": "cpu"},
        "model": {"path": str(folder)},
        "data": {"train": "unused"},
        "reward": {"function": "unused:unused"},
        "rollout": {"temperature": 0.7, "max_new_tokens": 48},
        "algorithm": {"entropy_coef": 0.05},
        "optimizer": PROBE,
    }
    return Config.model_validate(
        {key: defaults.get(key, {}) | sections.get(key, {}) for key in defaults | sections}
    )


def make_trajectories(
    reference, architecture, *, seed=0, replay=True, lengths=LENGTHS, noise=0.3, share=0.6, common=0
):
    """Ragged masks, one sequence with no loss, random routes, and ratios on both sides of the clip.

    The sequences begin with up to `common` equal tokens, whose routes are equal in all but every third.
    """
    rng, trajectories = np.random.default_rng(seed), []
    experts = [expert for expert in range(architecture.num_experts) if expert != IDLE_EXPERT]
    for index, n in enumerate(lengths):
        mask = (rng.random(n) < share) & (np.arange(n) >= n // 3) | (np.arange(n) == n - 1)
        mask &= (np.arange(n) > 0) & (index != 5)
        routes = None
        if replay and experts:
            choices = np.broadcast_to(experts, (n - 1, len(architecture.moe_layers), len(experts)))
            routes = rng.permuted(choices, axis=2)[..., : architecture.top_k].astype(np.uint8)
        trajectory = Trajectory(
            tokens=rng.integers(architecture.vocab_size, size=n, dtype=np.int32),
            loss_mask=mask,
            logprobs=np.zeros(n, np.float32),
            versions=np.full(n, index % 2, np.int32),
            routes=routes,
            text="",
            truncated=False,
            reward=0.0,
            advantage=float(np.float32(rng.normal())),
        )
        if trajectories and (k := min(common, n - 1, len(trajectories[-1].tokens) - 1)):
            trajectory.tokens[:k] = trajectories[-1].tokens[:k]
            if routes is not None and index % 3:
                routes[:k] = trajectories[-1].routes[:k]
        exact = reference.forward(trajectory, 0.7)[0].detach().numpy()
        trajectory.logprobs[1:] = (exact + noise * rng.normal(size=n - 1)) * mask[1:]
        trajectories.append(trajectory)
    return trajectories


def make_batches(folder, steps, updates=1, **options):
    """Each with its own tokens and routes."""
    from tests.support.reference import Reference

    make = functools.partial(make_trajectories, Reference(folder), read_architecture(folder), **options)
    return [[make(seed=step * updates + i) for i in range(updates)] for step in range(steps)]


def marks(trajectory):
    """What two sequences must agree in to share a position: the token, and its routes in all layers."""
    routes = trajectory.routes
    return [(x, b"" if routes is None else routes[i].tobytes()) for i, x in enumerate(trajectory.tokens[:-1])]


def prefix_rows(sequences):
    """`Microbatch.rows`, worked out without the packer. They are depth-first if the sequences are sorted."""
    trie, rows = {}, []
    for sequence in sequences:
        for position, mark in enumerate(sequence):
            rows.append(trie.setdefault((rows[-1] if position else None, mark), len(trie)))
    return np.array(rows, np.int32)


def pack(trajectories, layers, share_prefixes=False):
    """One micro-batch of read-only arrays. Version 1 is the one being trained."""
    trajectories = sorted(trajectories, key=marks) if share_prefixes else trajectories

    def joined(dtype, part):
        array = np.concatenate([np.zeros(0), *map(part, trajectories)]).astype(dtype)
        array.flags.writeable = False
        return array

    return Microbatch(
        lengths=joined(np.int32, lambda t: [len(t.tokens) - 1]),
        tokens=joined(np.int32, lambda t: t.tokens[:-1]),
        targets=joined(np.int32, lambda t: t.tokens[1:]),
        loss_mask=joined(bool, lambda t: t.loss_mask[1:]),
        logprobs=joined(np.float32, lambda t: t.logprobs[1:]),
        advantages=joined(np.float32, lambda t: np.full(len(t.tokens) - 1, t.advantage)),
        staleness=joined(np.int32, lambda t: 1 - t.versions[1:]),
        routes=None
        if layers is None
        else np.concatenate([layers[1], *(t.routes[:, layers[0]] for t in trajectories)]),
        episode_tokens=joined(np.int32, lambda t: [t.loss_mask[1:].sum()]),
        rows=prefix_rows(map(marks, trajectories)) if share_prefixes else None,
    )


@dataclass(frozen=True)
class Job:
    config: Config
    batches: list  # each a list of updates, each a list of trajectories
    microbatches: int = 2
    shares: tuple = ()  # the data rank of each sequence; by default they take turns
    resume: Path | None = None
    save: Path | None = None

    def batch(self, updates, learner):
        return Batch([self._update(trajectories, learner) for trajectories in updates])

    def _update(self, trajectories, learner):
        shares = self.shares or [i % learner.layout.data_ranks for i in range(len(trajectories))]
        mine = [t for t, rank in zip(trajectories, shares, strict=True) if rank == learner.data_rank]
        indices, routes = list(learner.layout.stage_layers[learner.stage]), trajectories[0].routes
        layers = None if routes is None else (indices, routes[:0, indices])
        count = self.microbatches + -self.microbatches % learner.layout.microbatch_multiple
        return Update(
            [pack(mine[i::count], layers, learner.layout.share_prefixes) for i in range(count)],
            tokens=sum(len(t.tokens) - 1 for t in trajectories),
            loss_tokens=sum(int(t.loss_mask.sum()) for t in trajectories),
            episodes=sum(bool(t.loss_mask.any()) for t in trajectories),
        )


def stored(config):
    """The model's tensors that the learner holds."""
    folder = Path(config.model.path)
    ignored = read_architecture(folder).ignored
    return {name: x for name, x in load_file(folder / "model.safetensors").items() if not ignored(name)}


def make_learner(config):
    from megarl.learner.learner import Learner

    def load(shards):
        tensors = stored(config)
        for box, view in shards:
            view.copy_(tensors[box.name][where(box)])

    return Learner(config, read_architecture(Path(config.model.path)), load)


def where(box):
    return tuple(slice(at, at + n) for at, n in zip(box.start, box.shape, strict=True))


def snapshot(learner):
    return [(box, view.to("cpu", torch.float32).numpy().copy()) for box, view in learner.shards()]


def train(job):
    """Runs on each rank. Returns each step's metrics, and the rank's final weights."""
    learner = make_learner(job.config)
    if job.resume:
        learner.load(job.resume)
    metrics = [learner.step(job.batch(updates, learner), i + 1) for i, updates in enumerate(job.batches)]
    if job.save:
        learner.save(job.save)
    return metrics, snapshot(learner)


def assemble(snapshots, config):
    """The whole tensors. Every element must be on some rank, and its replicas must be equal bit for bit."""
    tensors = {name: np.full(tensor.shape, np.nan, np.float32) for name, tensor in stored(config).items()}
    for box, values in (shard for each in snapshots for shard in each):
        place = tensors[box.name][where(box)]
        assert (np.isnan(place) | (place == values)).all(), f"the replicas of {box} differ"
        place[...] = values
    assert [name for name, tensor in tensors.items() if np.isnan(tensor).any()] == []
    return {name: torch.from_numpy(tensor) for name, tensor in tensors.items()}


def run(job, ranks):
    """Each step's metrics, on which all ranks must agree, and the final weights."""
    from tests.support.ranks import run_ranks

    device = job.config.run.device
    rehearsed = device == "cpu" and job.config.learner.backend == "transformer_engine"
    results = run_ranks(ranks, train, job, device=device, rehearsed=rehearsed)
    np.testing.assert_equal([metrics for metrics, _ in results], [results[0][0]] * ranks)
    return results[0][0], assemble([weights for _, weights in results], job.config)


def change(weights, config):
    """What training added to the weights as they were loaded."""
    dtype = getattr(torch, config.model.dtype)
    loaded = {name: x if "correction_bias" in name else x.to(dtype) for name, x in stored(config).items()}
    return {name: tensor - loaded[name] for name, tensor in weights.items()}


def worst(got, expected):
    """The largest error of any tensor, as a share of that tensor's largest element, and its name."""
    assert got.keys() == expected.keys()
    floor = 1e-3 * max(tensor.abs().max() for tensor in expected.values())
    return max(
        (float((got[name] - tensor).abs().max() / max(tensor.abs().max(), floor)), name)
        for name, tensor in expected.items()
    )
