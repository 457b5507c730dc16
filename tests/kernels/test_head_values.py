import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megarl_kernels import head, linear_logprob, linear_token_loss
from tests.kernels.cases import CPU, DTYPES, GRAD_TOLERANCE, ROUTES, assert_exact, assert_near, make_case

both_routes = pytest.mark.parametrize("route", ROUTES)


@both_routes
@settings(max_examples=25)
@given(
    tokens=st.integers(0, 11),
    hidden=st.integers(1, 19),
    vocab_size=st.integers(1, 70) | st.sampled_from([1024, 4095, 4096, 4097, 9001]),
    padding=st.integers(0, 9),
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 999),
    temperature=st.floats(0.5, 2),
    logit_scale=st.sampled_from([1.0, 0.125, 3.0]),
    chunk_size=st.none() | st.integers(1, 12),
)
def test_matches_float64(where, route, vocab_size, padding, **options):
    case = make_case(where, rows=vocab_size + padding, vocab_size=vocab_size, **options)
    assert_exact(case.run(route), case.exact())


@both_routes
def test_chunk_of_several_cache_blocks(where, route, monkeypatch):
    monkeypatch.setattr("megarl_kernels.torch_backend._block_elements", lambda tensor: 3 * 37)
    case = make_case(where, chunk_size=8)
    assert_exact(case.run(route), case.exact())


@both_routes
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [1e4, -1e4])
def test_logits_of_ten_thousand(where, route, dtype, offset):
    """Small integers multiply exactly, so any error is the softmax's. The peak rises in each block."""
    case = make_case(where, tokens=4, hidden=4, rows=9000, dtype=dtype)
    with torch.no_grad():
        case.hidden.round_()
        case.weight.mul_(2).round_()
        case.hidden[:, 0], case.weight[:, 0] = offset / 100, 100
        case.hidden[:, 1], case.weight[:, 1] = 1, torch.arange(9000) // 2000
        case.weight[7, 0] = -100 if offset > 0 else 104
    results, expected = case.run(route), case.exact()
    assert_exact(results[:3], expected[:3])
    assert_near(results[4], expected[4], GRAD_TOLERANCE[dtype])
    assert_near(results[3][:, 1:], expected[3][:, 1:], 5 * GRAD_TOLERANCE[dtype])


@both_routes
@pytest.mark.parametrize("dtype", DTYPES)
def test_strided_inputs_are_read_and_left_unchanged(where, route, dtype):
    case = make_case(where, tokens=14, hidden=16, dtype=dtype)
    case.hidden = case.hidden[::2, ::2]
    case.weight = case.weight.T.contiguous()[:8].T
    case.targets = case.targets.int()[::2]
    case.token_weights, case.advantage = case.token_weights[::2], case.advantage[::2]
    inputs = (case.hidden, case.weight, case.targets, case.token_weights)
    before = [tensor.clone() for tensor in inputs]
    assert_exact(case.run(route), case.exact())
    assert all(map(torch.equal, inputs, before))


@both_routes
def test_padding_is_never_read(where, route):
    case = make_case(where, rows=128, vocab_size=101)
    with torch.no_grad():
        case.weight[:101], case.weight[101:] = 0, math.nan
    _, logprob, entropy, d_hidden, d_weight = case.run(route)
    torch.testing.assert_close(logprob, torch.full_like(logprob, -math.log(101)))
    torch.testing.assert_close(entropy, -logprob)
    assert not d_hidden.any()
    assert d_weight[:101].all() and not d_weight[101:].any()


@both_routes
def test_no_rows_give_a_zero_that_is_attached(where, route):
    case = make_case(where, tokens=0)
    # Fills new memory with NaN, so that a gradient which was never written shows.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        loss, logprob, entropy, d_hidden, d_weight = case.run(route)
    finally:
        torch.use_deterministic_algorithms(False)
    assert loss == 0 and logprob.shape == entropy.shape == (0,)
    assert d_hidden.shape == (0, 8) and not d_weight.any()


@both_routes
@pytest.mark.parametrize("dtype", DTYPES)
def test_autocast_changes_nothing(where, route, dtype):
    case = make_case(where, dtype=dtype)
    with torch.autocast(where.device, torch.bfloat16):
        results = case.run(route)
    assert_exact(results, case.exact())


@both_routes
def test_fp16_scale_is_applied_before_rounding(where, route):
    """Unscaled, the gradient of every logit but the target's is below fp16's smallest number."""
    case = make_case(where, tokens=4, rows=3000, dtype=torch.float16)
    case.token_weights *= 1e-6 * 2**20
    others = torch.ones(3000, dtype=torch.bool, device=where.device).index_fill(0, case.targets, False)
    assert_near(case.run(route)[4][others], case.exact()[4][others], GRAD_TOLERANCE[torch.float16])


@both_routes
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_fp16_overflow_reaches_the_gradient(where, route):
    case = make_case(where, dtype=torch.float16)
    case.token_weights *= 2**32
    loss, _, _, d_hidden, d_weight = case.run(route)
    assert loss.isfinite() and not d_hidden.isfinite().all() and not d_weight.isfinite().all()


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_alone_has_its_gradient(where, used):
    case = make_case(where)
    case.token_loss = lambda rows, *results: results[used]
    assert_exact(case.run("one_pass"), case.exact())
    result = linear_logprob(case.hidden, case.weight, case.targets, **case.options)[used]
    assert_near(torch.autograd.grad(result, case.weight, case.token_weights)[0], case.exact()[4], 2e-5)


def test_token_weights_default_to_one(where):
    case = make_case(where, temperature=0.7)
    case.token_weights.fill_(1)
    results = linear_token_loss(case.hidden, case.weight, case.targets, case.token_loss, 0.7, where.backend)
    assert_exact(results, case.exact()[:3])
    assert [result.requires_grad for result in results] == [True, False, False]


def test_row_of_weight_zero_adds_nothing_even_if_its_loss_is_infinite(where):
    case = make_case(where)
    case.token_weights[6] = 0
    expected = case.exact()
    case.advantage[6] = math.inf
    assert_exact(case.run("one_pass"), expected)


def test_constant_loss_has_zero_gradients(where):
    case = make_case(where)
    case.token_loss = lambda rows, logprob, entropy: torch.ones_like(logprob)
    loss, _, _, d_hidden, d_weight = case.run("one_pass")
    torch.testing.assert_close(loss, case.token_weights.sum())
    assert not d_hidden.any() and not d_weight.any()


@both_routes
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_upstream_gradient_on_a_retained_graph(where, route, dtype):
    case = make_case(where, dtype=dtype)
    loss = getattr(case, route)()[0]
    for upstream in (1.0, -2.5, 1.0):
        (upstream * loss).backward(retain_graph=True)
    for tensor, want in zip((case.hidden, case.weight), case.exact()[3:], strict=True):
        assert_near(tensor.grad, -0.5 * want, 5 * GRAD_TOLERANCE[dtype])


@both_routes
@pytest.mark.parametrize("vocab_size", [5, 16, 37])
def test_a_vocabulary_that_is_cut_as_on_a_gpu(monkeypatch, route, vocab_size):
    spans = head._aligned_spans
    monkeypatch.setattr(head, "_aligned_spans", lambda weight: spans(weight.to("meta")))
    case = make_case(CPU, rows=40, vocab_size=vocab_size)
    assert_exact(case.run(route), case.exact())
