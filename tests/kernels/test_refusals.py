import math
import os
import subprocess
import sys

import pytest
import torch

from megarl_kernels import scale_, sum_of_squares
from tests.kernels.cases import CPU, ROUTES, make_case


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ({"hidden": torch.zeros(13, 1, 8)}, {}, r"not \[13, 1, 8\]"),
        ({"weight": torch.zeros(37, 9)}, {}, r"\[37, 9\]"),
        ({"targets": torch.zeros(12, dtype=torch.long)}, {}, r"and \[12\]"),
        ({"weight": torch.zeros(37, 8).half()}, {}, "not torch.float32 and torch.float16"),
        ({"hidden": torch.zeros(13, 8).double(), "weight": torch.zeros(37, 8).double()}, {}, "float64"),
        ({"targets": torch.zeros(13)}, {}, "int32 or int64"),
        ({"weight": torch.zeros(37, 8, device="meta")}, {}, "one device"),
        ({"targets": torch.arange(13) - 100}, {}, "target -100 of row 0"),
        ({"targets": torch.arange(13) + 25}, {}, r"target 37 of row 12 is outside the vocabulary \[0, 37\)"),
        ({"targets": torch.arange(13)}, {"vocab_size": 12}, "target 12 of row 12"),
        ({}, {"vocab_size": 38}, "the weight's 37 rows"),
        ({}, {"temperature": 0.0}, "temperature must be positive"),
        ({}, {"temperature": math.nan}, "temperature must be positive"),
        ({}, {"temperature": torch.ones(13)}, "temperature must be a number"),
        ({}, {"logit_scale": math.inf}, "logit_scale must be positive and finite"),
        ({}, {"chunk_size": 0}, "chunk_size must be positive"),
        ({}, {"backend": "cuda"}, "unknown kernel backend 'cuda'"),
        ({}, {"weight_grad": torch.zeros(37 * 8)}, r"weight_grad must be \[37, 8\]"),
        ({}, {"weight_grad": torch.zeros(37, 8).half()}, "weight_grad must be float32"),
    ],
)
def test_bad_arguments_are_named(route, tensors, options, message):
    case = make_case(CPU)
    vars(case).update(tensors)
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(case, route)(**options)


@pytest.mark.parametrize(
    ("token_weights", "message"),
    [
        (torch.ones(13, 1), r"must be \[13\]"),
        (torch.ones(13).half(), "must be float32"),
        (torch.ones(13, requires_grad=True), "detach it"),
    ],
)
def test_bad_token_weights_are_named(token_weights, message):
    with pytest.raises((ValueError, TypeError), match=f"token_weights.*{message}"):
        make_case(CPU).one_pass(token_weights=token_weights)


@pytest.mark.parametrize(
    ("token_loss", "message"),
    [
        (lambda rows, logprob, entropy: logprob.sum(), r"one loss per row.*not shape \[\]"),
        (lambda rows, logprob, entropy: None, "one loss per row.*not NoneType"),
        (lambda rows, logprob, entropy: logprob * torch.ones((), requires_grad=True), "detach it"),
    ],
)
def test_bad_token_loss_is_refused_before_the_buffer_changes(token_loss, message):
    case = make_case(CPU)
    case.token_loss, buffer = token_loss, torch.zeros_like(case.weight)
    with pytest.raises(ValueError, match=message):
        case.one_pass(weight_grad=buffer)
    assert not buffer.any()


@pytest.mark.parametrize("trains_hidden", [True, False])
def test_one_pass_into_a_buffer_refuses_an_upstream_gradient_other_than_one(trains_hidden):
    case = make_case(CPU)
    case.hidden.requires_grad_(trains_hidden)
    loss = case.one_pass(weight_grad=torch.zeros_like(case.weight))[0]
    with pytest.raises(RuntimeError, match="upstream gradient must be 1"):
        (loss / 2).backward()


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (torch.ones(4).double(), "buffer 1 is torch.float64"),
        (torch.ones(4)[::2], "buffer 1 is not contiguous"),
        (torch.ones(4, device="meta"), "buffer 1 is on meta"),
    ],
)
def test_bad_buffer_is_refused_before_any_is_scaled(second, message):
    first = torch.ones(4)
    with pytest.raises((ValueError, TypeError), match=message):
        scale_([first, second], 2.0)
    assert (first == 1).all()


def test_bare_buffer_and_vector_factor_are_refused():
    with pytest.raises(TypeError, match="sequence of tensors"):
        sum_of_squares(torch.ones(4))
    with pytest.raises(ValueError, match="0-dim"):
        scale_([torch.ones(4)], torch.ones(4))


def test_triton_is_imported_on_request_and_refused_where_it_cannot_run():
    script = """
import sys
import torch
sys.modules["triton"] = None
from megarl_kernels import sum_of_squares
print(sum_of_squares([torch.ones(4)]).item())
for attempt in range(2):
    try:
        sum_of_squares([torch.ones(4)], "triton")
    except (RuntimeError, ValueError) as error:
        print(error)
    del sys.modules["triton"]
"""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    total, missing, on_cpu = output.splitlines()
    assert total == "4.0"
    assert "install triton" in missing
    assert "needs CUDA tensors" in on_cpu and "TRITON_INTERPRET=1" in on_cpu
