"""The optimizer's side of loss scaling: one read of the gradient buffers, and one multiply."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megarl_kernels.backends import DTYPES, Backend, load_backend


def sum_of_squares(buffers: Sequence[Tensor], backend: str = "torch") -> Tensor:
    """Return the sum of all squared elements, as a 0-dim float64 tensor on the buffers' device.

    It is non-finite exactly when an element is, so it serves as the overflow check and as the norm.
    """
    flat, device, kernels = _prepare(buffers, backend)
    return kernels.sum_of_squares(flat) if flat else torch.zeros((), dtype=torch.float64, device=device)


def scale_(buffers: Sequence[Tensor], factor: float | Tensor, backend: str = "torch") -> None:
    """Multiply each buffer in place by `factor`, a number or a 0-dim tensor, in float32 arithmetic."""
    flat, device, kernels = _prepare(buffers, backend)
    if isinstance(factor, Tensor) and factor.ndim:
        raise ValueError(f"factor must be a number or a 0-dim tensor, not of shape {list(factor.shape)}")
    if isinstance(factor, Tensor) and not factor.is_cpu:
        factor = factor.detach().to(device, torch.float32)
    else:
        # Unlike a copy from the host, a fill does not wait for the device.
        factor = torch.full((), float(factor), dtype=torch.float32, device=device)
    for buffer in flat:
        kernels.scale_(buffer, factor)


def _prepare(buffers: Sequence[Tensor], backend: str) -> tuple[list[Tensor], torch.device, Backend]:
    """Check every buffer before any is touched, and return flat views of those with elements."""
    if isinstance(buffers, Tensor):
        raise TypeError("buffers must be a sequence of tensors: pass [buffer]")
    device = buffers[0].device if buffers else torch.device("cpu")
    for index, buffer in enumerate(buffers):
        if buffer.dtype not in DTYPES:
            raise TypeError(f"buffer {index} is {buffer.dtype}, not float32, bfloat16 or float16")
        if buffer.device != device:
            raise ValueError(f"buffer {index} is on {buffer.device}, but buffer 0 is on {device}")
        if not buffer.is_contiguous():
            raise ValueError(f"buffer {index} is not contiguous")
    flat = [buffer.detach().view(-1) for buffer in buffers if buffer.numel()]
    return flat, device, load_backend(backend, device if buffers else torch.device("cuda"))
