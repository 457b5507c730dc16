"""Taking a colocated learner's tensors off the GPU while the servers have it, and bringing them back.

Gradients are dropped, by Megatron's `offload_grad_buffers`. Weights and Adam's state are copied to host
memory, and their storages are shrunk to nothing, as Megatron does with its own buffers. So every view of
them, in the model, the optimizer and the weight sync, is valid again once they are back.

Megatron's own offload of those two is not used. It leaves frozen weights and the reference model on the
GPU, and would move the state of `optimizer.offload` onto it.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from megarl.learner.optimizer import Optimizer
from megarl.records import Resident

_ALIGNMENT = 64  # bytes, of each copy in host memory


class Offload:
    """Moves one rank's state between its device and host memory."""

    def __init__(
        self, models: list[Any], reference: list[Any], optimizer: Optimizer, device: torch.device
    ) -> None:
        """`models` are wrapped in Megatron's DDP, and `reference` holds the chunks of any further model."""
        self.resident = Resident.EVERYTHING
        self._models, self._reference, self._optimizer, self._device = models, reference, optimizer, device
        self._weights, self._training_state = _HostCopies(device), _HostCopies(device)

    def keep(self, resident: Resident) -> None:
        """Move tensors so that the device holds just this much."""
        before, self.resident = self.resident, resident
        if before is Resident.EVERYTHING and resident < before:
            for model in self._models:
                model.offload_grad_buffers(empty_cache=False)
            # In float32 the optimizer's master weights are views of the model's.
            weights = {weight.untyped_storage() for weight in _parameters(self._models)}
            state = (*self._optimizer_tensors(), *_parameters(self._reference))
            self._training_state.offload(each for each in state if each.untyped_storage() not in weights)
        if resident is Resident.NOTHING and resident < before:
            self._weights.offload(_parameters(self._models))
        if before is Resident.NOTHING and resident > before:
            self._weights.restore()
        if resident is Resident.EVERYTHING and resident > before:
            self._training_state.restore()
            for model in self._models:
                model.restore_grad_buffers(synchronize=False)
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # another process cannot use what torch's allocator has cached

    def readable(self, view: Tensor) -> Tensor:
        """A view of the learner's state, or if that is offloaded, the same view of its copy on the host."""
        return self._weights.readable(self._training_state.readable(view))

    def _optimizer_tensors(self) -> Iterator[Tensor]:
        """The master weights and Adam's moments, without its step counts and whatever is on the host."""
        for part in self._optimizer.parts:
            states = (value for state in part.optimizer.state.values() for value in state.values())
            for value in (*part.get_parameters(), *states):
                if isinstance(value, Tensor) and value.dim() and value.device == self._device:
                    yield value


def _parameters(modules: list[Any]) -> Iterator[Tensor]:
    """All weights, whether trained or frozen. Buffers are small, and stay on the device."""
    return (weight for module in modules for weight in module.parameters())


class _Mirror(NamedTuple):
    """All the bytes of one storage, and their place in host memory."""

    device: Tensor  # [bytes]
    host: Tensor  # [bytes]


class _HostCopies:
    """Offloads whole storages. Their host memory is kept from one time to the next, as pinning is slow."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._mirrors: dict[UntypedStorage, _Mirror] = {}
        self._offloaded: dict[UntypedStorage, _Mirror] = {}

    def offload(self, tensors: Iterable[Tensor]) -> None:
        storages = {tensor.untyped_storage(): tensor for tensor in tensors if tensor.numel()}
        self._add([tensor for storage, tensor in storages.items() if storage not in self._mirrors])
        self._offloaded = {storage: self._mirrors[storage] for storage in storages}
        for storage, (device, host) in self._offloaded.items():
            host.copy_(device, non_blocking=True)
            if self._on_gpu:
                storage.resize_(0)
            else:  # there is nothing to gain by freeing it, and these bytes are NaN, so that any use shows
                device.fill_(0xFF)

    def restore(self) -> None:
        for storage, (device, host) in self._offloaded.items():
            if self._on_gpu:
                storage.resize_(len(host))
            device.copy_(host, non_blocking=True)
        self._offloaded = {}

    def readable(self, view: Tensor) -> Tensor:
        if (mirror := self._offloaded.get(view.untyped_storage())) is None:
            return view
        values = mirror.host.view(view.dtype)
        return values.as_strided(view.shape, view.stride(), values.storage_offset() + view.storage_offset())

    def _add(self, tensors: list[Tensor]) -> None:
        """Give these tensors' storages places in one new block of host memory."""
        if not tensors:
            return
        sizes = [tensor.untyped_storage().nbytes() for tensor in tensors]
        padded = [math.ceil(size / _ALIGNMENT) * _ALIGNMENT for size in sizes]
        block = torch.empty(sum(padded), dtype=torch.uint8)
        if self._on_gpu:  # `pin_memory` would round the size up to a power of two
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(block.data_ptr(), len(block), 0))
        for tensor, size, place in zip(tensors, sizes, block.split(padded), strict=True):
            whole = tensor.detach().as_strided((size // tensor.itemsize,), (1,), 0).view(torch.uint8)
            self._mirrors[tensor.untyped_storage()] = _Mirror(whole, place[:size])
