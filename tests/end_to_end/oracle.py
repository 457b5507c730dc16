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


def truncated_logprobs(model, tokens, temperature, top_k, top_p):
    """Like `logprobs_of`, but over the likeliest tokens: `top_k` at most, until they add up to `top_p`."""
    tokens = torch.tensor(tokens)
    logits = model(tokens[None, :-1], use_cache=False).logits[0] / temperature
    likeliest, order = logits.softmax(-1).sort(descending=True)
    cut = (likeliest.cumsum(-1) - likeliest > top_p) | (torch.arange(order.shape[1]) >= top_k)
    return (
        logits.masked_fill(cut.scatter(1, order, cut), -1e4).log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    )


def cross_entropy(model, samples):
    """The mean over all loss tokens."""
    each = (logprobs_of(model, s["tokens"], 1.0)[0][torch.tensor(s["loss_mask"][1:]) > 0] for s in samples)
    return -torch.cat(list(each)).mean()


def policy_loss(
    model, samples, temperature, entropy_coef, top_k=None, top_p=None, teacher=None, distill_coef=0
):
    rewards, total = defaultdict(list), 0
    for sample in samples:
        rewards[sample["epoch"], sample["prompt_id"]].append(sample["reward"])
    for sample in samples:
        group, tokens = rewards[sample["epoch"], sample["prompt_id"]], sample["tokens"]
        advantage = (sample["reward"] - statistics.mean(group)) / (statistics.stdev(group) + 1e-6)
        assert sample["advantage"] == pytest.approx(advantage, abs=1e-6)
        with routed(model, sample.get("routes")):
            logprobs, entropy = logprobs_of(model, tokens, temperature)
        if teacher:  # the steps are on-policy, so the rollout's logprobs are these
            advantage += distill_coef * (logprobs_of(teacher, tokens, 1.0)[0] - logprobs).detach()
        if top_k or top_p:
            with routed(model, sample.get("routes")):
                logprobs = truncated_logprobs(model, tokens, temperature, top_k or 10**6, top_p or 2.0)
        ratio = (logprobs - torch.tensor(sample["logprobs"][1:])).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + entropy_coef * entropy
        total -= gain[torch.tensor(sample["loss_mask"][1:]).bool()].sum()
    return total / sum(sum(sample["loss_mask"]) for sample in samples)


def train(folder, steps, *, clip_grad, lr, eps, sft=False, **algorithm):
    """The model after those steps, and each step's gradient norm."""
    model, norms = load(folder), []
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0, lr=lr, eps=eps)
    for samples in steps:
        optimizer.zero_grad()
        (cross_entropy(model, samples) if sft else policy_loss(model, samples, **algorithm)).backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), clip_grad)))
        optimizer.step()
    return model, norms


def difference(first, second):
    """The largest, between two models' weights."""
    theirs = second.state_dict()
    return max(float((weight - theirs[name]).abs().max()) for name, weight in first.state_dict().items())
