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

    def token_loss(self, rows, logprob, entropy):
        """Not linear, and different in each row, so that a wrong row or a stale value shows."""
        return self.advantage[rows] * (logprob + 0.5 * logprob.tanh()) - 0.3 * entropy

    def one_pass(self, **options):
        options = {"token_weights": self.token_weights, **self.options, **options}
        return linear_token_loss(self.hidden, self.weight, self.targets, self.token_loss, **options)

    def two_passes(self, **options):
        logprob, entropy = linear_logprob(self.hidden, self.weight, self.targets, **self.options | options)
        return (self.token_weights * self.token_loss(slice(None), logprob, entropy)).sum(), logprob, entropy

    def run(self, route, **options):
        """Return loss, logprob, entropy and the two gradients."""
        loss, logprob, entropy = getattr(self, route)(**options)
        return loss, logprob, entropy, *torch.autograd.grad(loss, (self.hidden, self.weight))

    def exact(self):
        hidden, weight = (tensor.detach().double().requires_grad_() for tensor in (self.hidden, self.weight))
        scale = self.options.get("logit_scale", 1.0) / self.options.get("temperature", 1.0)
        logprobs = (hidden @ weight[: self.options.get("vocab_size")].T * scale).log_softmax(1)
        logprob = logprobs.gather(1, self.targets.long()[:, None])[:, 0]
        entropy = -(logprobs.exp() * logprobs).sum(1)
        loss = (self.token_weights * self.token_loss(slice(None), logprob, entropy)).sum()
        return loss, logprob, entropy, *torch.autograd.grad(loss, (hidden, weight))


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
    for got, want in zip(results[:3], expected[:3], strict=True):
        assert got.dtype == torch.float32
        torch.testing.assert_close(got.double(), want, rtol=2e-5, atol=5e-5)
    for got, want in zip(results[3:], expected[3:], strict=True):
        assert_near(got, want, GRAD_TOLERANCE[got.dtype])
