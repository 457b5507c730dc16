import pytest
import torch

from tests.kernels.cases import DTYPES, GRAD_TOLERANCE, ROUTES, assert_near, make_case

both_routes = pytest.mark.parametrize("route", ROUTES)


@both_routes
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("in_float32", [True, False])
def test_gradient_is_added_to_the_buffer_and_not_given_to_autograd(where, route, dtype, in_float32):
    case = make_case(where, dtype=dtype, vocab_size=30, temperature=0.7)
    buffer = torch.full_like(case.weight, 0.25, dtype=torch.float32 if in_float32 else dtype)
    getattr(case, route)(weight_grad=buffer)[0].backward()
    *_, d_hidden, d_weight = case.exact()
    assert_near(buffer, d_weight + 0.25, GRAD_TOLERANCE[dtype])
    assert_near(case.hidden.grad, d_hidden, GRAD_TOLERANCE[dtype])
    assert case.weight.grad is None and (buffer[30:] == 0.25).all()


@both_routes
def test_buffer_is_filled_when_no_input_requires_a_gradient(where, route):
    case = make_case(where)
    case.hidden, case.weight = case.hidden.detach(), case.weight.detach()
    buffer = torch.zeros_like(case.weight)
    getattr(case, route)(weight_grad=buffer)[0].backward()
    assert_near(buffer, case.exact()[4], 2e-5)


@both_routes
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_buffer_is_left_alone_with_gradients_off(where, route, mode):
    case = make_case(where)
    buffer = torch.zeros_like(case.weight)
    with mode():
        loss = getattr(case, route)(weight_grad=buffer)[0]
    assert_near(loss, case.exact()[0], 2e-5)
    assert not buffer.any() and not loss.requires_grad


def test_two_passes_honour_any_upstream_gradient(where):
    case = make_case(where)
    buffer = torch.zeros_like(case.weight)
    (3 * case.two_passes(weight_grad=buffer)[0]).backward()
    assert_near(buffer, 3 * case.exact()[4], 2e-5)


def test_one_pass_refuses_a_second_backward(where):
    case = make_case(where)
    loss = case.one_pass(weight_grad=torch.zeros_like(case.weight))[0]
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="backward may run once"):
        loss.backward()
