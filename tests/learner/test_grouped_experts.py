"""Both ways of multiplying each expert's tokens by its matrix, against autograd on one product at a time."""

import pytest
import torch

from tests.support.ranks import run_ranks

COUNTS = [5, 0, 19, 1, 0]  # no multiples of anything, and experts without tokens


def largest_error(device, dtype, one_kernel):
    from megarl.learner import grouped_experts

    torch.manual_seed(0)
    shapes = (sum(COUNTS), 64), (len(COUNTS), 48, 64), (sum(COUNTS), 48)
    tokens, weight, upstream = (torch.randn(shape).to(device, dtype) for shape in shapes)
    if device == "cpu" and one_kernel:  # a CPU has torch's function too, with the same checks of its operands
        grouped_experts._grouped_mm_takes = lambda tokens, weight: True
    assert grouped_experts._grouped_mm_takes(tokens, weight) == one_kernel
    exact = [x.double().requires_grad_() for x in (tokens, weight)]
    expected = torch.cat(
        [run @ matrix.T for run, matrix in zip(exact[0].split(COUNTS), exact[1], strict=True)]
    )
    output = grouped_experts.grouped_linear(tokens.requires_grad_(), weight.requires_grad_(), COUNTS)
    output.backward(upstream)
    expected.backward(upstream.double())
    assert not weight.grad[1].any()
    pairs = (output, expected), (tokens.grad, exact[0].grad), (weight.grad, exact[1].grad)
    return max(((got - each).abs().max() / each.abs().max()).item() for got, each in pairs)


@pytest.mark.engines
@pytest.mark.parametrize(
    ("device", "dtype", "one_kernel"),
    [
        ("cpu", torch.float32, False),
        ("cpu", torch.bfloat16, True),
        pytest.param("cuda", torch.float16, False, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, True, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_outputs_and_gradients(device, dtype, one_kernel):
    [error] = run_ranks(1, largest_error, device, dtype, one_kernel, device=device)
    assert error < (1e-6 if dtype == torch.float32 else 1e-2)
