"""The oracle: transformers in one process, a sequence at a time. It shares no code with the learner."""

import contextlib
import copy

import numpy as np
import torch

from tests.support.models import FAMILIES, family_of


class Reference:
    def __init__(self, folder):
        self.family = family_of(folder)
        self.model = self.family.load(folder)
        self.initial = copy.deepcopy(self.model)

    def forward(self, trajectory, temperature, *, initial=False):
        """Logprobs and entropies [n - 1] of tokens 1 to n - 1, and each router's (logits, choice).

        The initial model chooses its own experts. The trained one follows `trajectory.routes`, if any.
        """
        model = self.initial if initial else self.model
        tokens = torch.from_numpy(trajectory.tokens.astype(np.int64))
        with routed(model, None if initial else trajectory.routes) as routers:
            logits = model(tokens[None, :-1], use_cache=False).logits[0]
        logprobs = (logits / temperature).log_softmax(1)
        return logprobs.gather(1, tokens[1:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1), routers

    def loss(self, trajectories, config, proximal=None):
        """The whole loss of one update. `proximal` has one tensor of logprobs for each trajectory."""
        algorithm, sums, counts, balance = config.algorithm, [], [], 0.0
        for i, trajectory in enumerate(trajectories):
            logprob, entropy, routers = self.forward(trajectory, config.rollout.temperature)
            balance += sum(self._imbalance(*router) for router in routers)
            mask = torch.from_numpy(trajectory.loss_mask[1:].copy())
            if not mask.any():
                continue
            rollout = torch.from_numpy(trajectory.logprobs[1:].copy())
            old = proximal[i] if algorithm.proximal == "learner" else rollout
            losses = _policy(algorithm, logprob[mask], old[mask], trajectory.advantage)
            losses = losses * _correction(algorithm.importance, (old - rollout)[mask].exp())
            losses = losses - algorithm.entropy_coef * entropy[mask]
            if algorithm.kl_coef:
                gap = self.forward(trajectory, config.rollout.temperature, initial=True)[0].detach() - logprob
                losses = losses + algorithm.kl_coef * (gap.exp() - gap - 1)[mask]
            sums.append(losses.sum())
            counts.append(mask.sum())
        sums, counts = torch.stack(sums), torch.stack(counts)
        policy = {
            "token-mean": sums.sum() / counts.sum(),
            "seq-mean-token-mean": (sums / counts).mean(),
            "seq-mean-token-sum": sums.mean(),
            "seq-mean-token-sum-norm": sums.mean() / config.rollout.max_new_tokens,
        }[algorithm.aggregation]
        return policy + algorithm.aux_loss_coef * balance / sum(len(t.tokens) - 1 for t in trajectories)

    def train(self, batches, config):
        """Each batch is a list of updates, each a list of trajectories. Returns every gradient norm."""
        settings, norms = config.optimizer, []
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        groups = [{"params": [w for w in weights if w.ndim > 1]}]
        groups.append({"params": [w for w in weights if w.ndim == 1], "weight_decay": 0.0})
        adam = torch.optim.AdamW(
            groups, settings.lr, tuple(settings.betas), settings.eps, settings.weight_decay
        )
        for updates in batches:
            for trajectories, proximal in [(each, self.logprobs(each, config)) for each in updates]:
                adam.zero_grad()
                self.loss(trajectories, config, proximal).backward()
                norms.append(torch.nn.utils.clip_grad_norm_(weights, settings.clip_grad or np.inf).item())
                adam.step()
        return norms

    @torch.no_grad()
    def logprobs(self, trajectories, config):
        return [self.forward(each, config.rollout.temperature)[0] for each in trajectories]

    def gradients(self, trajectories, config):
        """Under the names of the published checkpoints. A buffer's is 0."""
        self.model.zero_grad()
        self.loss(trajectories, config, self.logprobs(trajectories, config)).backward()
        holder = copy.deepcopy(self.model)
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            holder.state_dict()[name].copy_(0 if tensor.grad is None else tensor.grad)
        return self.family.published(holder)

    def _imbalance(self, logits, choice):
        scores = self.family.scores(logits)
        experts = logits.shape[1]
        shares = choice.flatten().bincount(minlength=experts) / choice.numel()
        return experts * (shares * (scores / scores.sum(1, keepdim=True)).sum(0)).sum()


def published(model):
    """A model's trained tensors, as its family's files hold them."""
    return FAMILIES[model.config.model_type].published(model)


def _policy(algorithm, logprob, old, advantage):
    low, high = 1 - algorithm.clip, 1 + (algorithm.clip_high or algorithm.clip)
    ratio = (logprob - old).exp()
    if algorithm.loss == "cispo":
        return -ratio.clamp(low, high).detach() * advantage * logprob
    if algorithm.loss == "gspo":
        ratio = (logprob - old).mean().exp().expand_as(logprob)
    if advantage >= 0:
        return -advantage * ratio.clamp(max=high)
    return -advantage * ratio.clamp(low, algorithm.dual_clip)


def _correction(importance, weights):
    if importance.mode == "truncate":
        return weights.clamp(importance.low, importance.high)
    if importance.mode == "mask":
        return weights.where((weights >= importance.low) & (weights <= importance.high), 0)
    return weights


@contextlib.contextmanager
def routed(model, routes):
    """Force `routes` [tokens, MoE layers, top-k] on the routers, and collect what each computed."""
    family, config, seen = FAMILIES[model.config.model_type], model.config.get_text_config(), []

    def force(module, inputs, outputs):
        logits, weights, choice = family.router_outputs(outputs)
        if routes is not None:
            choice = torch.from_numpy(routes[:, len(seen)].astype(np.int64))
            weights = family.route_weights(config, logits, choice)
        seen.append((logits, choice))
        return family.router_outputs((logits, weights, choice))

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if family.is_router(module):
                stack.enter_context(module.register_forward_hook(force))
        yield seen
