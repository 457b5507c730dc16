"""Compile each kernel for real GPUs, with the types and alignments that a launch would infer."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from megarl_kernels import triton_backend
from tests.kernels.cases import DTYPES

pytestmark = [
    pytest.mark.engines,
    pytest.mark.skipif(triton_backend.INTERPRETED, reason="interpreted kernels do not compile"),
]


@pytest.fixture
def compile_launches(monkeypatch, tmp_path):
    """Return a function that runs a call of the back end, and compiles what it would have launched."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def compile_for(arch, function, *arguments):
        driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
            get_current_device=lambda: f"sm_{arch}",
            get_current_stream=lambda device: 0,
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        compiled = []

        def subscript(kernel, grid):
            return lambda *args, **kwargs: compiled.append(kernel.warmup(*args, grid=grid, **kwargs))

        monkeypatch.setattr(triton.JITFunction, "__getitem__", subscript)
        function(*arguments)
        (kernel,) = compiled
        return kernel

    return compile_for


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches(dtype, width, size):
    logits, columns = empty(2048, 131136)[:, :width], empty(2048, dtype=torch.int64)
    out = empty(2048, 131136, dtype=dtype)[:, :width]
    return [
        (triton_backend.row_stats, logits, columns),
        (triton_backend.row_grad, logits, columns, empty(4, 2048), out),
        (triton_backend.sum_of_squares, [empty(size, dtype=dtype)]),
        (triton_backend.scale_, empty(size, dtype=dtype), empty()),
    ]


def assert_no_spills(kernel, tmp_path):
    cubin = tmp_path / "kernel.cubin"
    cubin.write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    assert "STACK:0 " in usage and "LOCAL:0 " in usage, usage
    # At most half of a multiprocessor's 65,536 registers, so that one program loads while another sums.
    assert int(re.search(r"REG:(\d+)", usage)[1]) * 32 * triton_backend.NUM_WARPS <= 32768, usage


@pytest.mark.parametrize("arch", [80, 90, 100])
@pytest.mark.parametrize("dtype", DTYPES)
def test_kernels_compile_with_wide_loads_and_no_spills(compile_launches, tmp_path, arch, dtype):
    for launch in launches(dtype, width=131072, size=2**30):
        kernel = compile_launches(arch, *launch)
        assert_no_spills(kernel, tmp_path)
        assert re.search(r"ld\.global\S*\.v[48]\.b(32|64)", kernel.asm["ptx"]), kernel.name


@pytest.mark.parametrize("size", [1, 50257])
def test_odd_sizes_compile_with_no_spills(compile_launches, tmp_path, size):
    """Triton compiles another kernel for a size that 16 does not divide, and a third for a size of 1."""
    for launch in launches(torch.bfloat16, width=size, size=size):
        assert_no_spills(compile_launches(90, *launch), tmp_path)


@pytest.mark.parametrize("size", [2**31 - 16, 2**32])
def test_buffer_offsets_are_64_bit(compile_launches, size):
    for launch in launches(torch.float32, width=16, size=size)[2:]:
        code = compile_launches(90, *launch).asm["ttir"]
        arithmetic = re.findall(r"arith\.(?:muli|addi|cmpi) [^:]*: (\S+)", code)
        assert arithmetic and all("i64" in kind for kind in arithmetic), code
        assert size < 2**31 or "%size: i64" in code, code
