"""Replaces the parts of torch and Triton that would call the CUDA driver. The patches are permanent."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch._dynamo  # it inspects torch's functions, so it must see the originals
import triton
from torch import Tensor
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor

from tests.rehearsal import extension, read_back
from tests.rehearsal.memory_trace import memory
from tests.rehearsal.operand_checks import check_compiled_kernel, check_triton_kernel


def install() -> None:
    """Patch torch, and import Transformer Engine and the learner over it."""
    _patch_device()
    _patch_tensors()
    _patch_compilers()
    extension.install(
        extension.KernelHooks(
            shapes_only=True, check_tensors=check_compiled_kernel, inside_kernel=memory.fused
        )
    )
    _replace(torch.cuda, is_available=lambda: True)
    _hide_fakeness_from_attention()
    _replace(torch.cuda, is_available=lambda: False)  # or Megatron's imports would query the driver
    importlib.import_module("megarl.learner")
    _replace(torch.cuda, is_available=lambda: True)


def _replace(owner: object, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


class _StreamOrEvent:
    cuda_stream = 0
    __init__ = wait_stream = wait_event = record = wait = synchronize = _nothing

    def record_event(self, event: object = None) -> object:
        return event or self


def _patch_device() -> None:
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor then builds on the host, and copies
    torch.autograd.set_multithreading_enabled(False)  # a thread for the device would ask the driver for it
    _replace(torch.accelerator, current_accelerator=_nothing, is_available=lambda: False)
    _replace(fake_tensor, init_gpu_context=_nothing)
    _replace(fake_tensor.FakeTensorMode, avoid_device_init=True)
    stream, generator = _StreamOrEvent(), torch.Generator()
    _replace(
        torch.cuda,
        _lazy_init=_nothing,
        _lazy_call=lambda function, **kwargs: function(),
        _exchange_device=lambda device: 0,
        _maybe_exchange_device=lambda device: 0,
        current_device=lambda: 0,
        device_count=lambda: 1,
        device_of=lambda tensor: contextlib.nullcontext(),
        is_bf16_supported=lambda *args, **kwargs: True,
        Stream=_StreamOrEvent,
        Event=_StreamOrEvent,
        current_stream=lambda device=None: stream,
        stream=lambda stream: contextlib.nullcontext(),
        synchronize=_nothing,
        is_current_stream_capturing=lambda: False,
        default_generators=(generator,),
        manual_seed=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        max_memory_allocated=lambda device=None: memory.peak.bytes,
        empty_cache=_nothing,
        cudart=lambda: SimpleNamespace(cudaHostRegister=lambda address, size, flags: 0),
    )
    _replace(torch.cuda.random, get_rng_state=torch.cuda.get_rng_state)


def _patch_tensors() -> None:
    real_tensor, real_address, real_resize = torch.tensor, Tensor.data_ptr, torch.UntypedStorage.resize_

    def resize(storage: Any, size: int) -> None:
        real_resize(storage, size)
        memory.resized(storage)

    def storage_address(storage: Any) -> int:
        return storage._cdata * 256  # unique, and aligned as CUDA's allocations are

    def address(tensor: Tensor) -> int:
        if not isinstance(tensor, FakeTensor):
            return real_address(tensor)
        return storage_address(tensor.untyped_storage()) + int(tensor.storage_offset()) * tensor.itemsize

    _replace(torch, tensor=lambda *args, pin_memory=False, **kwargs: real_tensor(*args, **kwargs))
    _replace(torch.UntypedStorage, data_ptr=storage_address, resize_=resize)
    _replace(Tensor, data_ptr=address, pin_memory=lambda self: self, record_stream=_nothing)
    _replace(FakeTensor, data_ptr=address, tolist=lambda self: read_back.read(self).tolist())
    _replace(torch.nn.Module, _apply=_move_module)


def _move_module(root: torch.nn.Module, move: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """`Module.to` swaps a fake weight's contents, which torch refuses once something weakly refers to it."""
    for module in root.modules():
        for name, weight in module._parameters.items():
            if weight is not None and not weight.is_cuda:
                moved = torch.nn.Parameter(move(weight.detach()), weight.requires_grad)
                vars(moved).update(vars(weight) | vars(moved))  # a fake tensor keeps its device there
                module._parameters[name] = moved
        for name, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[name] = move(buffer)
    return root


def _patch_compilers() -> None:
    """A Triton kernel only has its operands checked, as its caller allocates the outputs."""

    def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        while not isinstance(kernel, triton.JITFunction):
            kernel = kernel.fn
        check_triton_kernel(kernel.__name__, [*args, *kwargs.values()])

    def as_one_kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
        if function is None:
            return as_one_kernel

        @functools.wraps(function)
        def compiled(*args: Any, **kwargs: Any) -> Any:
            with memory.fused():
                return function(*args, **kwargs)

        return compiled

    _replace(triton.JITFunction, run=launch)
    _replace(triton.runtime.Autotuner, run=launch)
    _replace(torch, compile=as_one_kernel)


def _hide_fakeness_from_attention() -> None:
    """Transformer Engine picks its attention kernel by `type(query)`, and knows none for a `FakeTensor`."""
    from transformer_engine.pytorch.attention.dot_product_attention import utils

    choose_kernel = utils.get_attention_backend

    def choose_as_for_plain_tensors(params: Any) -> Any:
        params.qkv_type = Tensor
        return choose_kernel(params)

    utils.get_attention_backend = choose_as_for_plain_tensors
