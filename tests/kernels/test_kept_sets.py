"""The logprob among the ids that top-k or top-p sampling kept."""

import pytest
import torch

from megarl_kernels import linear_logprob, linear_token_loss
from tests.kernels.cases import CPU, DTYPES, ROUTES, assert_exact, assert_near, make_case

# Chunks are of 5 rows: the second has no set at all.
SIZES = [1, 37, 0, 2, 11, 0, 0, 0, 0, 0, 3, 1, 30]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("route", ROUTES)
def test_values_and_gradients_match_a_masked_softmax(where, route, dtype):
    case = make_case(where, dtype=dtype, rows=40, vocab_size=37, temperature=0.7).keep(SIZES)
    assert_exact(case.run(route), case.exact())


@pytest.mark.parametrize("route", ROUTES)
def test_no_rows(where, route):
    case = make_case(where, tokens=0).keep([])
    assert_exact(case.run(route), case.exact())


@pytest.mark.parametrize("route", ROUTES)
def test_a_set_far_below_the_peak_keeps_its_precision(where, route):
    """The learner may have moved on since the set was sampled."""
    case = make_case(where, tokens=2, hidden=2, rows=4)
    with torch.no_grad():
        case.hidden.fill_(1)
        case.weight.copy_(torch.tensor([[300.0, 0], [0, 1], [0, 2], [0, 4]]))
    case.targets[:] = 1
    case.options["kept"] = torch.tensor([1, 2, 3, 1]), torch.tensor([2, 2])
    assert_exact(case.run(route), case.exact())


def test_a_nearly_certain_target_keeps_its_gradient_in_bfloat16(where):
    hidden = torch.ones(1, 1, dtype=torch.bfloat16, device=where.device)
    weight = torch.tensor([[7.0], [0], [0]], dtype=torch.bfloat16, device=where.device, requires_grad=True)
    targets, kept = (
        torch.zeros(1, dtype=torch.int64, device=where.device),
        (torch.arange(2), torch.tensor([2])),
    )
    loss, *_ = linear_token_loss(
        hidden, weight, targets, lambda rows, *results: results[2], backend=where.backend, kept=kept
    )
    rest = (
        torch.tensor([[1.0], [-1], [0]], device=where.device).double() * torch.tensor(-7.0).sigmoid().item()
    )
    assert_near(torch.autograd.grad(loss, weight)[0], rest, 1e-2, floor=0)


@pytest.mark.parametrize(
    ("ids", "sizes", "message"),
    [
        ([0, 1, 2], [2, 1], "target 1 of row 1 is not in its kept set"),
        ([0, 0, 1], [2, 1], "target 0 of row 0 is not in its kept set exactly once"),
        ([0, 1, 37], [1, 2], r"a kept id is outside the vocabulary \[0, 37\)"),
        ([0, -1, 1], [2, 1], "a kept id is outside the vocabulary"),
        ([0, 1], [1, 2], "that add up to 3"),
        ([0, 1], [3, -1], "none negative"),
        ([0, 1], [2], r"sizes \[2\]"),
        ([0.0, 1.0], [1, 1], "int32 or int64"),
    ],
)
def test_bad_sets_are_refused(ids, sizes, message):
    case = make_case(CPU, tokens=2)
    with pytest.raises((ValueError, TypeError), match=message):
        linear_logprob(
            case.hidden, case.weight, torch.arange(2), kept=(torch.tensor(ids), torch.tensor(sizes))
        )
