"""The `torch` back end's attention, against whole sequences under a dense mask."""

import gc
import inspect
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.learner.test_token_layout import groups, lay_out
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.engines
HEADS, GROUPS, WIDTH, SCALE = 4, 2, 8, 0.3
# Forks at three depths, a sequence that is another's prefix, two equal ones, and more rows than two tiles.
FOREST = sorted(
    [[0] * 100 + [1] * 40 + [n] * (3 + 9 * n) for n in (0, 2, 3)]
    + [[0] * 100 + [n] * 24 for n in range(2, 8)]
    + [[0] * 7, [0] * 7 + [5], [1] * 30, [1] * 30, [2]]
)


def dense_attention(query, key, value, scale, window=None, sinks=None):
    """Of one sequence, whose last positions the queries are."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    distance = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    hidden = (distance < 0) | (distance >= (window or len(key)))
    scores = torch.einsum("qhd,khd->hqk", query, key).mul(scale).masked_fill(hidden, -torch.inf)
    total = scores.logsumexp(2, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - total).exp(), value)


def rehearse_flash_attention():
    """Give a CPU torch's own `varlen_attn`, with a stand-in for FlashAttention's two kernels."""
    from torch.nn.attention import varlen

    from megarl.learner.attention import packed

    def attend(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, scale, window_size, backend, **unused):
        assert backend == varlen._FLASH_ATTENTION_BACKEND and window_size[1] == 0
        assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
        queries, keys = cu_seq_q.diff().tolist(), cu_seq_k.diff().tolist()
        assert (max_q, max_k) == (max(queries), max(keys))
        pieces = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
        return torch.cat([dense_attention(*piece, scale, window_size[0] + 1) for piece in pieces])

    def named(operation, args):
        call = inspect.signature(operation._init_fn).bind(*args)
        call.apply_defaults()
        return call.arguments

    @varlen._varlen_attn.register_kernel("cpu")
    def forward(*args):
        return attend(**named(varlen._varlen_attn, args)), torch.empty(0), torch.empty(0)

    @varlen._varlen_attn_backward.register_kernel("cpu")
    def backward(*args):
        call = named(varlen._varlen_attn_backward, args)
        operands = [call.pop(name) for name in ("query", "key", "value")]

        def gradients():
            return torch.func.vjp(lambda *each: attend(*each, **call), *operands)[1](call["grad_out"])

        with ThreadPoolExecutor(1) as pool:  # within a kernel, this thread cannot differentiate
            return pool.submit(gradients).result()

    packed._flash_attention_takes = lambda query: True


def build(sequences, shared, window=None, sinks=False, device="cpu", dtype=torch.float32):
    """This rank's module and its description of the micro-batch, and the layout. All ranks are CP ranks."""
    from megatron.core import parallel_state

    from megarl.learner.attention import PackedAttention
    from megarl.learner.attention.tiles import cut_into_tiles
    from megarl.learner.attention.varlen import plan_calls
    from megarl.learner.token_tree import TokenTree

    rank, cp = torch.distributed.get_rank(), torch.distributed.get_world_size()
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(context_parallel_size=cp)
    config = SimpleNamespace(
        window_size=window and (window - 1, 0),
        window_attn_skip_freq=None,
        softmax_type="learnable" if sinks else "vanilla",
        num_attention_heads=HEADS,
        tensor_model_parallel_size=1,
        params_dtype=dtype,
    )
    tp_group = parallel_state.get_tensor_model_parallel_group()
    module = PackedAttention(config, 1, SimpleNamespace(tp=tp_group), SCALE).to(device)
    layout = lay_out(sequences, shared, cp=cp)
    packed = SimpleNamespace(
        tree=TokenTree.of(layout, rank, device),
        tiles=cut_into_tiles(layout, rank),
        calls=plan_calls(layout, rank, device),
    )
    return module, packed, layout


def error_of(shared, window, sinks, device="cpu", dtype=torch.float32):
    """The largest error of this rank's outputs and gradients, as a share of each tensor's largest element."""
    module, packed, layout = build(FOREST, shared, window, sinks, device, dtype)
    torch.manual_seed(0)
    *whole, upstream = (torch.randn(layout.size, n, WIDTH).to(dtype) for n in (HEADS, GROUPS, GROUPS, HEADS))
    exact = [x.double().requires_grad_() for x in (*whole, torch.randn(HEADS).to(dtype))]
    paths = torch.from_numpy(layout.paths).split(layout.path_lengths.tolist())
    outputs = [
        dense_attention(*(x[p] for x in exact[:3]), SCALE, window, exact[3] if sinks else None) for p in paths
    ]
    expected = torch.cat(outputs)[layout.first_copy]
    expected.backward(upstream.double())

    held = packed.tree.held.cpu()
    operands = [x[held].to(device).requires_grad_() for x in whole]
    if sinks:
        module.softmax_offset.detach().copy_(exact[3].detach())
    output = module(*operands, None, packed_seq_params=packed)
    output.backward(upstream[held].flatten(1).to(device))
    pairs = [(output, expected[held].flatten(1))]
    pairs += [(got.grad, each.grad[held]) for got, each in zip(operands, exact, strict=False)]
    if sinks:
        torch.distributed.all_reduce(module.softmax_offset.grad)
        pairs.append((module.softmax_offset.grad, exact[3].grad))
    return max(
        float((got.detach().cpu() - each.detach()).abs().max() / each.detach().abs().max())
        for got, each in pairs
    )


def errors_of_both_kernels():
    cases = list(itertools.product((True, False), (None, 5, 110)))
    errors = {("tiles", *case, sinks): error_of(*case, sinks) for case in cases for sinks in (False, True)}
    rehearse_flash_attention()
    return errors | {("flash", *case): error_of(*case, False) for case in cases}


@pytest.mark.parametrize("cp", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_outputs_and_gradients_with_windows_and_sinks(cp):
    for errors in run_ranks(cp, errors_of_both_kernels):
        assert {case: error for case, error in errors.items() if not error < 1e-5} == {}


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)], ids=str)
@pytest.mark.parametrize(("window", "sinks"), [(None, False), (5, False), (110, False), (5, True)])
def test_a_tree_on_a_gpu(window, sinks, dtype, tolerance):
    [error] = run_ranks(1, error_of, True, window, sinks, "cuda", dtype, device="cuda")
    assert error < tolerance


def sink_entry():
    module, *_ = build(FOREST, True, sinks=True)
    entries = module.sharded_state_dict("core_attention.", (), {"dp_cp_group": torch.distributed.group.WORLD})
    return [(each.key, each.global_shape, each.data is module.softmax_offset) for each in entries.values()]


def test_sinks_are_saved_under_megatrons_key():
    assert run_ranks(1, sink_entry) == [[("core_attention.softmax_offset", (HEADS,), True)]]


class Allocations(TorchDispatchMode):
    """The storages that operations make: the bytes of the largest, and of those still alive."""

    def __init__(self):
        super().__init__()
        self.largest, self._storages = 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            self.largest = max(self.largest, storage.nbytes())
            self._storages.add(storage)
        return result

    def alive(self):
        gc.collect(0)
        return sum(storage.nbytes() for storage in self._storages)


def bytes_for_each_row(sequences):
    """Of what the forward pass keeps, and of the largest tensor of either pass."""
    module, packed, layout = build(sequences, True)
    operands = [
        torch.randn(len(packed.tree.held), n, WIDTH, requires_grad=True) for n in (HEADS, GROUPS, GROUPS)
    ]
    with Allocations() as allocations:
        output = module(*operands, None, packed_seq_params=packed)
        kept = allocations.alive()
        output.backward(output.detach())
    return np.array([kept, allocations.largest]) / layout.size


def growth_of_both_kernels():
    """By how much the bytes for each row grow when lengths and group sizes are four times as large."""
    tiles = [bytes_for_each_row([[0] * length]) for length in (512, 2048)]
    rehearse_flash_attention()
    flash = [bytes_for_each_row(groups(1, 4 * n, 32 * n, lambda: 8)) for n in (1, 4)]
    return [*tiles[1] / tiles[0], *flash[1] / flash[0]]


@pytest.mark.parametrize("cp", [1, 2])
def test_memory_is_linear_in_the_rows(cp):
    for growth in run_ranks(cp, growth_of_both_kernels):
        assert max(growth) < 1.5  # quadratic memory would give 4
