"""This machine's GPUs, read through NVML, which neither imports torch nor starts CUDA."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pynvml

from megarl.errors import MegarlError

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


@dataclass(frozen=True)
class Gpu:
    """One GPU that a process on this machine may use."""

    name: str
    memory: int  # bytes
    capability: tuple[int, int]  # (9, 0) for an H100
    id: str = "0"  # as `CUDA_VISIBLE_DEVICES` names it
    exclusive: bool = False  # its compute mode admits only one process


@dataclass(frozen=True)
class Driver:
    """The NVIDIA driver that is loaded."""

    version: str
    cuda: tuple[int, int]  # the newest CUDA that it runs


def local_gpus() -> list[Gpu]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` leaves visible, in its order. Without a driver there are none."""
    with _nvml() as loaded:
        return [_describe(name, handle) for name, handle in _visible_handles()] if loaded else []


def local_driver() -> Driver | None:
    """The NVIDIA driver, or None on a machine without one."""
    with _nvml() as loaded:
        if not loaded:
            return None
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()  # 13020 is 13.2
        return Driver(pynvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10))


def visible_gpus(device: str) -> list[str]:
    """The GPUs that a run on `device` may use here, as `CUDA_VISIBLE_DEVICES` names them."""
    return [gpu.id for gpu in local_gpus()] if device == "cuda" else []


@contextlib.contextmanager
def _nvml() -> Iterator[bool]:
    """Open NVML, and yield whether there is a driver. A driver that fails is an error."""
    try:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            if error.value not in _NO_DRIVER:
                raise
            yield False
            return
        try:
            yield True
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise MegarlError(f"the NVIDIA driver does not work: {error}. See what `nvidia-smi` says") from error


def _visible_handles() -> Iterator[tuple[str, Any]]:
    """Each visible GPU's name and NVML handle. As in CUDA, the list ends at a name that is not a GPU's."""
    count = pynvml.nvmlDeviceGetCount()
    named = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    names = [name.strip() for name in named.split(",")]
    if len(set(names)) < len(names):  # CUDA shows no GPU at all if one is named twice
        return
    for name in names:
        if (handle := _find_handle(name, count)) is None:
            return
        yield name, handle


def _find_handle(name: str, count: int) -> Any:
    """The handle of the GPU with this index, UUID or unambiguous start of a UUID, or None."""
    if name.isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(name)) if int(name) < count else None
    if name.startswith("MIG-"):
        return pynvml.nvmlDeviceGetHandleByUUID(name)
    if name.startswith("GPU-"):
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(count))
        matches = [handle for handle in handles if pynvml.nvmlDeviceGetUUID(handle).startswith(name)]
        return matches[0] if len(matches) == 1 else None
    return None


def _describe(name: str, handle: Any) -> Gpu:
    # A MIG instance has its own memory, but only the card that it is cut from has a capability.
    card = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if name.startswith("MIG-") else handle
    return Gpu(
        name=pynvml.nvmlDeviceGetName(handle),
        memory=pynvml.nvmlDeviceGetMemoryInfo(handle).total,
        capability=pynvml.nvmlDeviceGetCudaComputeCapability(card),
        id=name,
        exclusive=pynvml.nvmlDeviceGetComputeMode(card) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )
