"""The one bucket of memory that a conversion reads into."""

import math

import torch


class Buffer:
    """Used again and again, since touching fresh pages costs as much as the copy itself."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8).numpy()

    def tensor(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        """Valid until the next call. Its storage is no larger than it, for `torch.save` writes storages."""
        kind, count = getattr(torch, dtype), math.prod(shape)
        if count == 0:
            return torch.empty(shape, dtype=kind)
        if count * kind.itemsize > len(self._memory):
            self._memory = torch.empty(count * kind.itemsize, dtype=torch.uint8).numpy()
        return torch.frombuffer(self._memory, dtype=kind, count=count).view(shape)
