"""Random problems for the head, and their answers in float64."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from megarl_kernels import linear_logprob, linear_token_loss

ROUTES = ["one_pass", "two_passes"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Half-precision gradients are rounded twice, and Triton's interpreter truncates to bfloat16.
GRAD_TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1.5e-2, torch.float16: 2e-3}


class Where(NamedTuple):
    backend: str
    device: str


CPU = Where("torch", "cpu")


@dataclass
class Case:
    hidden: torch.Tensor
    weight: torch.Tensor
    targets: torch.Tensor
    token_weights: torch.Tensor
    advantage: torch.Tensor
    options: dict = field(default_factory=dict)

    def token_loss(self, rows, logprob, entropy, kept_logprob=0.0):
        """Not linear, and different in each row, so that a wrong row or a stale value shows."""
        return self.advantage[rows] * (logprob + 0.5 * (logprob - 3 * kept_logprob).tanh()) - 0.3 * entropy

    def one_pass(self, **options):
        options = {"token_weights": self.token_weights, **self.options, **options}
        return linear_token_loss(self.hidden, self.weight, self.targets, self.token_loss, **options)

    def two_passes(self, **options):
        results = linear_logprob(self.hidden, self.weight, self.targets, **self.options | options)
        return (self.token_weights * self.token_loss(slice(None), *results)).sum(), *results

    def keep(self, sizes):
        """Give each row a set of this size, in no order, that holds its target."""
        vocab, sets = self.options.get("vocab_size", len(self.weight)), [torch.zeros(0, dtype=torch.int64)]
        random = torch.Generator().manual_seed(0)
        for target, size in zip(self.targets.tolist(), sizes, strict=True):
            scores = torch.rand(vocab, generator=random)
            scores[target] = 2
            sets.append(scores.topk(size).indices[torch.randperm(size, generator=random)])
        self.options["kept"] = torch.cat(sets).int(), torch.tensor(sizes, dtype=torch.int32)
        return self

    def run(self, route, **options):
        """Return loss, logprob, entropy, the kept logprob if there are sets, and the two gradients."""
        loss, *results = getattr(self, route)(**options)
        return loss, *results, *torch.autograd.grad(loss, (self.hidden, self.weight))

    def exact(self):
        hidden, weight = (tensor.detach().double().requires_grad_() for tensor in (self.hidden, self.weight))
        scale = self.options.get("logit_scale", 1.0) / self.options.get("temperature", 1.0)
        logprobs = (hidden @ weight[: self.options.get("vocab_size")].T * scale).log_softmax(1)
        logprob = logprobs.gather(1, self.targets.long()[:, None])[:, 0]
        results = [logprob, -(logprobs.exp() * logprobs).sum(1)]
        if "kept" in self.options:
            ids, sizes = self.options["kept"]
            dropped = (sizes > 0)[:, None].repeat(1, logprobs.shape[1])
            dropped[torch.repeat_interleave(sizes), ids] = False
            results.append(
                logprob - logprobs.masked_fill(dropped.to(logprobs.device), -torch.inf).logsumexp(1)
            )
        loss = (self.token_weights * self.token_loss(slice(None), *results)).sum()
        return loss, *results, *torch.autograd.grad(loss, (hidden, weight))


def make_case(where, tokens=13, hidden=8, rows=37, dtype=torch.float32, seed=0, **options):
    random = {"generator": torch.Generator().manual_seed(seed)}
    return Case(
        torch.randn(tokens, hidden, **random).to(where.device, dtype).requires_grad_(),
        (torch.randn(rows, hidden, **random) / hidden**0.5).to(where.device, dtype).requires_grad_(),
        torch.randint(options.get("vocab_size", rows), (tokens,), **random).to(where.device),
        (0.5 + torch.rand(tokens, **random)).to(where.device),
        torch.randn(tokens, **random).to(where.device),
        {"backend": where.backend, "chunk_size": 5, **options},
    )


def assert_near(got, want, tolerance, floor=1e-6):
    assert got.shape == want.shape
    error = (got.double() - want).norm()
    assert error <= tolerance * want.norm() + floor, f"error {error:.2e}, norm {want.norm():.2e}"


def assert_exact(results, expected):
    values = 4 if len(expected) in (4, 6) else 3  # the gradients, if any, come after
    for got, want in zip(results[:values], expected[:values], strict=True):
        assert got.dtype == torch.float32
        torch.testing.assert_close(got.double(), want, rtol=2e-5, atol=5e-5)
    for got, want in zip(results[values:], expected[values:], strict=True):
        assert_near(got, want, GRAD_TOLERANCE[got.dtype])
