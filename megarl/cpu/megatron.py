"""Lets unmodified megatron-core train on a CPU, with real parallelism over gloo.

The patches are process-wide and permanent. They replace attributes, because a `TorchFunctionMode` taxes
every operation and is off inside `backward()`, where Megatron allocates "cuda" tensors too.
`torch.cuda.is_available()` is false throughout, so libraries keep choosing their CPU kernels.
"""

import contextlib
import functools
import importlib
import logging
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_FACTORIES = ("tensor", "as_tensor", "arange", "rand", "randn")
_FILLS = ("empty", "zeros", "ones", "full")
_GPU_PACKAGES = ("transformer_engine", "apex", "amp_C", "flash_attn", "deep_ep")


@functools.cache
def install() -> None:
    """Redirect Megatron's CUDA calls to the CPU. Call it before `megatron` is first imported."""
    if "megatron.core" in sys.modules:
        raise RuntimeError("megarl.cpu.megatron.install() must run before megatron.core is imported")
    _hide_gpus()
    # Megatron's jit_fuser is torch.compile, which would build C++ kernels in every rank.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    importlib.import_module("torch._dynamo")  # it inspects torch's functions, so it must see the originals
    _patch_devices()
    _patch_streams()
    _patch_generators()
    _patch_type_names()
    _patch_collectives()
    _provide_weight_gradient_kernel()


def _replace(owner: object, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _hide_gpus() -> None:
    """Make CUDA and the packages of GPU kernels look absent, even on a machine that has them."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _replace(torch.cuda, is_available=lambda: False)
    # Megatron takes its optimizer and router kernels from these whenever they can be imported.
    modules: dict[str, Any] = sys.modules
    modules.update(dict.fromkeys(_GPU_PACKAGES))


def _is_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a function that makes tensors, so that it ignores a CUDA `device` and `pin_memory`."""

    @functools.wraps(factory)
    def wrapper(*args: Any, **kwargs: Any) -> Tensor:
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return wrapper


def _patch_devices() -> None:
    """Make `device="cuda"` and `device=torch.cuda.current_device()` mean the CPU."""
    for name in (*_FACTORIES, *_FILLS, *(f"{fill}_like" for fill in _FILLS)):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    for name in ("new_empty", "new_zeros"):
        setattr(Tensor, name, _on_cpu(getattr(Tensor, name)))
    real_to = _on_cpu(Tensor.to)

    def to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args and _is_cuda(args[0]):
            args = ("cpu", *args[1:])
        return real_to(self, *args, **kwargs)

    _replace(Tensor, to=to, cuda=lambda self, *args, **kwargs: self)
    _replace(torch.cuda, current_device=lambda: 0)


class _Synchronous:
    """Stands in for a stream or an event: work on a CPU is done when its call returns."""

    __init__ = wait_stream = wait_event = record = wait = synchronize = _nothing

    def record_event(self, event: object = None) -> object:
        return event or self


def _patch_streams() -> None:
    """Make CUDA's streams and events do nothing."""
    stream = _Synchronous()
    _replace(
        torch.cuda,
        Stream=_Synchronous,
        Event=_Synchronous,
        current_stream=lambda device=None: stream,
        stream=lambda stream: contextlib.nullcontext(),
        synchronize=_nothing,
        is_current_stream_capturing=lambda: False,
    )


def _patch_generators() -> None:
    """Let Megatron's tracker of random states fork and restore the CPU's generator."""
    generator = torch.default_generator
    # On a machine with GPUs it may be too late to hide them, and CUDA sets its own generators as it starts.
    torch.cuda._lazy_call(lambda: _replace(torch.cuda, default_generators=(generator,)))
    _replace(
        torch.cuda,
        default_generators=(generator,),
        _lazy_call=lambda callback, **kwargs: callback(),
        manual_seed=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
    )
    _replace(torch.cuda.random, get_rng_state=torch.cuda.get_rng_state)
    logging.getLogger("megatron.core.tensor_parallel.random").addFilter(
        lambda record: "CPU RNG state changed" not in record.getMessage()
    )


def _patch_type_names() -> None:
    """Give Megatron CUDA's type names: its optimizers accept only such as "torch.cuda.HalfTensor"."""
    real_type = Tensor.type

    def type_(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(self, *args, **kwargs)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if isinstance(result, str) and caller.startswith("megatron."):
            return result.replace("torch.", "torch.cuda.", 1)
        return result

    _replace(Tensor, type=type_)


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Skip an in-place collective on one rank, where gloo would copy every weight onto itself."""

    def wrapper(output: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Any:
        alone = not args and not kwargs.get("async_op") and dist.get_world_size(kwargs.get("group")) == 1
        if alone and output.data_ptr() == source.data_ptr():
            return None
        return collective(output, source, *args, **kwargs)

    return wrapper


def _patch_collectives() -> None:
    """Make gloo accept the MoE dispatcher's calls: split sizes as tensors, and gathers of unequal parts."""
    real_all_to_all, real_all_gather = dist.all_to_all_single, dist.all_gather

    def all_to_all_single(
        output: Tensor,
        input: Tensor,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        **kwargs: Any,
    ) -> Any:
        # Megatron turns split sizes into arrays only when they are CUDA tensors.
        received, sent = (
            x.tolist() if torch.is_tensor(x) else x for x in (output_split_sizes, input_split_sizes)
        )
        return real_all_to_all(output, input, received, sent, **kwargs)

    def all_gather(
        tensor_list: list[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False
    ) -> Any:
        if async_op or all(part.shape == tensor.shape for part in tensor_list):
            return real_all_gather(tensor_list, tensor, group=group, async_op=async_op)
        tensor_list[dist.get_rank(group)].detach().copy_(tensor.detach())
        for source, part in enumerate(tensor_list):
            dist.broadcast(part, group=group, group_src=source)
        return None

    _replace(
        dist,
        all_to_all_single=all_to_all_single,
        all_gather=all_gather,
        all_gather_into_tensor=_unless_alone(dist.all_gather_into_tensor),
        reduce_scatter_tensor=_unless_alone(dist.reduce_scatter_tensor),
    )


def _provide_weight_gradient_kernel() -> None:
    """Stand in for Apex's kernel, with which linear layers add their gradient straight into `main_grad`."""

    def accumulate(inputs: Tensor, grad_outputs: Tensor, main_grad: Tensor) -> None:
        # main_grad [out, in] += grad_outputs [tokens, out]^T @ inputs [tokens, in]
        main_grad.addmm_(grad_outputs.flatten(0, -2).float().T, inputs.flatten(0, -2).float())

    sys.modules["fused_weight_gradient_mlp_cuda"] = module = ModuleType("fused_weight_gradient_mlp_cuda")
    _replace(module, wgrad_gemm_accum_fp32=accumulate)
