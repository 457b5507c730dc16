"""GRPO in plain transformers and one process, from a run's dumped samples. It shares no code with megarl."""

import statistics
from collections import defaultdict

import numpy as np
import pytest
import torch

from tests.support import reference
from tests.support.models import family_of


def load(folder):
    return family_of(folder).load(folder)


def routed(model, routes):
    """The routers choose these experts, [positions][layers][top-k], and weigh them as usual."""
    return reference.routed(model, None if routes is None else np.array(routes))


def logprobs_of(model, tokens, temperature):
    """[n - 1] logprobs of the tokens after the first, and entropies."""
    tokens = torch.tensor(tokens)
    logq = (model(tokens[None, :-1], use_cache=False).logits[0] / temperature).log_softmax(-1)
    return logq.gather(1, tokens[1:, None])[:, 0], -(logq.exp() * logq).sum(-1)


def train(folder, steps, *, temperature, entropy_coef, clip_grad, **adam):
    """The model after those steps, and each step's gradient norm."""
    model, norms = load(folder), []
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0, **adam)
    for samples in steps:
        rewards = defaultdict(list)
        for sample in samples:
            rewards[sample["epoch"], sample["prompt_id"]].append(sample["reward"])
        optimizer.zero_grad()
        for sample in samples:
            group = rewards[sample["epoch"], sample["prompt_id"]]
            advantage = (sample["reward"] - statistics.mean(group)) / (statistics.stdev(group) + 1e-6)
            assert sample["advantage"] == pytest.approx(advantage, abs=1e-6)
            with routed(model, sample.get("routes")):
                logprobs, entropy = logprobs_of(model, sample["tokens"], temperature)
            ratio = (logprobs - torch.tensor(sample["logprobs"][1:])).exp()
            gain = (
                torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + entropy_coef * entropy
            )
            loss = -gain[torch.tensor(sample["loss_mask"][1:]).bool()].sum()
            (loss / sum(sum(other["loss_mask"]) for other in samples)).backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), clip_grad)))
        optimizer.step()
    return model, norms


def difference(first, second):
    """The largest, between two models' weights."""
    theirs = second.state_dict()
    return max(float((weight - theirs[name]).abs().max()) for name, weight in first.state_dict().items())
