"""What the head computes, allocates and waits for, counted at torch's dispatcher."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megarl_kernels import linear_logprob, scale_, sum_of_squares
from tests.kernels.cases import CPU, DTYPES, ROUTES, Where, make_case


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.products, self.largest_bytes = 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__.rstrip("_") in ("mm", "addmm", "bmm"):
            self.products += 1
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.largest_bytes = max(self.largest_bytes, tensor.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize(
    ("route", "for_hidden", "for_weight", "products"),
    [
        ("one_pass", True, True, 3),
        ("one_pass", True, False, 2),
        ("one_pass", False, True, 2),
        ("two_passes", True, True, 4),
        ("two_passes", True, False, 3),
        ("two_passes", False, True, 3),
    ],
)
def test_only_the_needed_products_run(route, for_hidden, for_weight, products):
    case = make_case(CPU, tokens=10, chunk_size=5)
    case.hidden.requires_grad_(for_hidden)
    case.weight.requires_grad_(for_weight)
    with Recorder() as recorder:
        getattr(case, route)()[0].backward()
    assert recorder.products == 2 * products
    assert (case.hidden.grad is not None, case.weight.grad is not None) == (for_hidden, for_weight)


@pytest.mark.parametrize("route", ROUTES)
def test_one_product_under_no_grad(route):
    case = make_case(CPU, tokens=10, chunk_size=5)
    with torch.no_grad(), Recorder() as recorder:
        getattr(case, route)()
    assert recorder.products == 2


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nothing_larger_than_a_chunk_is_allocated_and_no_logits_are_kept(route, dtype):
    case = make_case(CPU, tokens=2048, hidden=4, rows=4096, dtype=dtype, chunk_size=128)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x)
    with Recorder() as recorder, hooks:
        case.run(route)
    assert 1 <= recorder.largest_bytes / (128 * 4096 * 4) < 1.05
    assert max(saved) == case.weight.numel()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_head_reads_no_value_on_the_host(route, dtype):
    """A meta tensor has no values, so an operation that would wait for a GPU raises on it."""
    case = make_case(Where("torch", "meta"), dtype=dtype)
    assert case.run(route)[4].dtype == dtype
    getattr(case, route)(weight_grad=torch.zeros_like(case.weight))[0].backward()
    assert case.hidden.grad.is_meta


@pytest.mark.parametrize("dtype", DTYPES)
def test_buffer_kernels_read_no_value_on_the_host(dtype):
    buffers = [torch.empty(5000, dtype=dtype, device="meta")]
    total = sum_of_squares(buffers)
    scale_(buffers, total.rsqrt())
    assert total.is_meta and total.dtype == torch.float64


@pytest.mark.parametrize(("vocab", "chunks", "spans"), [(151_936, 4, 1), (37_984, 2, 1), (50_257, 2, 2)])
def test_off_the_cpu_a_narrow_shard_has_taller_chunks_and_an_odd_one_is_cut(vocab, chunks, spans):
    with torch.device("meta"), Recorder() as recorder:
        linear_logprob(torch.empty(8192, 8), torch.empty(vocab, 8), torch.empty(8192, dtype=torch.int64))
    assert recorder.products == chunks * spans


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("route", ROUTES)
def test_nothing_waits_for_a_real_gpu(backend, route):
    case = make_case(Where(backend, "cuda"), dtype=torch.bfloat16)
    buffer = torch.zeros_like(case.weight, dtype=torch.float32)
    torch.cuda.set_sync_debug_mode("error")
    try:
        getattr(case, route)(weight_grad=buffer)[0].backward()
        scale_([buffer], sum_of_squares([buffer], backend).rsqrt(), backend)
        scale_([buffer], 2.0, backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert buffer.norm().item() == pytest.approx(2.0, rel=1e-4)
