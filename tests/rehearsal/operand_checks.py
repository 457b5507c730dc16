"""Refuses tensors that NCCL, Triton or Transformer Engine would misread. torch checks its own operands."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from tests.rehearsal.call_site import call_site

# These read their operands' strides, and need only each head's values to be adjacent.
_STRIDED_KERNELS = ("fused_rope_", "fused_attn_")


class OperandError(RuntimeError):
    """On a GPU this call would crash, or read the wrong memory."""


def check_allocated(name: str, tensors: Iterable[Tensor]) -> None:
    if any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in tensors):
        raise OperandError(f"{call_site()} gives {name} a tensor whose memory has been freed")


def check_collective(name: str, tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        _check(f"NCCL's {name}", tensor, readable=tensor.is_contiguous())


def check_compiled_kernel(name: str, tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        readable = tensor.stride(-1) == 1 if name.startswith(_STRIDED_KERNELS) else tensor.is_contiguous()
        _check(f"the kernel {name}", tensor, readable)


def check_triton_kernel(name: str, arguments: Sequence[Any]) -> None:
    """Triton passes a tensor as its address, so any unusual stride has to be an argument of its own."""
    numbers = {argument for argument in arguments if isinstance(argument, int)}
    for tensor in arguments:
        if isinstance(tensor, Tensor):
            _check(f"the kernel {name}", tensor, readable=_unusual_strides(tensor) <= numbers)


def _unusual_strides(tensor: Tensor) -> set[int]:
    """Those that do not follow from the size and the stride of the next dimension."""
    unusual, expected = set(), 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if size > 1:
            if stride != expected:
                unusual.add(stride)
            expected = size * stride
    return unusual


def _check(receiver: str, tensor: Tensor, readable: bool) -> None:
    if not tensor.is_cuda:
        raise OperandError(f"{call_site()} gives {receiver} a CPU tensor of shape {list(tensor.shape)}")
    if not readable:
        raise OperandError(
            f"{call_site()} gives {receiver} a strided tensor: shape {list(tensor.shape)}, "
            f"strides {list(tensor.stride())}"
        )
