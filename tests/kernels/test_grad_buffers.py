import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megarl_kernels import scale_, sum_of_squares
from tests.kernels.cases import DTYPES

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered")
layouts = st.lists(
    st.tuples(st.integers(0, 70) | st.sampled_from([2048, 4096, 4097, 10_001]), st.sampled_from(DTYPES)),
    min_size=1,
    max_size=3,
)


def make_buffers(where, layout):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(size, generator=generator).to(where.device, dtype) for size, dtype in layout]


def assert_sum_is_exact(buffers, where):
    total = sum_of_squares(buffers, where.backend)
    assert (total.shape, total.dtype, total.device) == ((), torch.float64, buffers[0].device)
    exact = sum(buffer.double().square().sum() for buffer in buffers)
    torch.testing.assert_close(total, exact, rtol=1e-6, atol=0)


@settings(max_examples=25)
@given(layout=layouts)
def test_sum_matches_float64(where, layout):
    assert_sum_is_exact(make_buffers(where, layout), where)


def test_sum_of_millions_keeps_its_digits(where):
    """Long enough for a second block in torch, and a second turn of each Triton program."""
    assert_sum_is_exact(make_buffers(where, [(2**22 + 5000, torch.float32)]), where)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(dtype, torch.finfo(dtype).max) for dtype in DTYPES] + [(torch.float32, 1e-30), (torch.float32, 0.0)],
)
def test_finite_extremes_neither_overflow_nor_vanish(where, dtype, value):
    assert_sum_is_exact([torch.full((5000,), value, dtype=dtype, device=where.device)], where)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("index", [0, 4999])
def test_one_bad_element_makes_the_sum_non_finite(where, dtype, value, index):
    buffers = make_buffers(where, [(10, dtype), (5000, dtype)])
    buffers[1][index] = value
    assert not sum_of_squares(buffers, where.backend).isfinite()


def test_no_buffers_sum_to_zero(where):
    scale_([], 2.0, where.backend)
    assert sum_of_squares([], where.backend) == 0


@settings(max_examples=25)
@given(layout=layouts, factor=st.sampled_from([0.0, 0.3, -7.0]), as_tensor=st.booleans())
def test_scale_touches_its_views_and_nothing_else(where, layout, factor, as_tensor):
    owners = make_buffers(where, [(size + 2, dtype) for size, dtype in layout])
    expected = [owner.clone() for owner in owners]
    given_factor = torch.tensor(factor, dtype=torch.float64, device=where.device) if as_tensor else factor
    scale_([owner[1:-1] for owner in owners], given_factor, where.backend)
    for owner, want in zip(owners, expected, strict=True):
        want[1:-1] = want[1:-1].float() * factor
        torch.testing.assert_close(owner, want, rtol=torch.finfo(owner.dtype).eps, atol=0)


def test_factor_is_not_rounded_to_the_buffers_type(where):
    buffer = torch.full((2, 3), 2.0**15, dtype=torch.float16, device=where.device)
    scale_([buffer], torch.tensor(2.0**-26, device=where.device), where.backend)
    assert (buffer == 2.0**-11).all()
