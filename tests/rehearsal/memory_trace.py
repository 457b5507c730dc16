"""The bytes of fake CUDA tensors that are alive: what `torch.cuda.memory_allocated` would say."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor, UntypedStorage

from tests.rehearsal.call_site import call_site

_MIB = 1 << 20
_NAMED_BYTES = 4 * _MIB  # smaller tensors are counted, but not listed


@dataclass(frozen=True)
class Peak:
    """The moment at which most was allocated."""

    bytes: int = 0
    site: str = ""
    tensors: list[str] = field(default_factory=list)  # the large ones, with the lines that made them

    def __str__(self) -> str:
        lines = (f"  {count} x {tensor}" for tensor, count in Counter(self.tensors).items())
        return "\n".join([f"{self.bytes // _MIB} MiB at {self.site}, of which", *lines])


class MemoryTrace:
    def __init__(self) -> None:
        self.allocated = 0
        self.peak = Peak()
        self._storages: dict[int, weakref.ref[object]] = {}
        self._sizes: dict[int, int] = {}
        self._named: dict[int, str] = {}
        self._kernel_depth = 0

    def add(self, tensor: Tensor) -> None:
        """Count a tensor's storage until it is freed, unless it is counted already."""
        storage = tensor.untyped_storage()
        if (key := storage._cdata) in self._storages:
            return
        size = self._sizes[key] = storage.nbytes()
        self._storages[key] = weakref.ref(storage, lambda _: self._free(key))
        self.allocated += size
        if size >= _NAMED_BYTES:
            self._named[key] = f"{size // _MIB} MiB, {tensor.dtype}{list(tensor.shape)}, from {call_site()}"
        self._note_peak()

    def resized(self, storage: UntypedStorage) -> None:
        """Follow a storage that has been shrunk or grown in place, as an offload does."""
        if (key := storage._cdata) in self._sizes:
            self.allocated += storage.nbytes() - self._sizes[key]
            self._sizes[key] = storage.nbytes()
            self._note_peak()

    @contextlib.contextmanager
    def fused(self) -> Iterator[None]:
        """Around plain torch that stands for one kernel: only what outlives it counts."""
        self._kernel_depth += 1
        try:
            yield
        finally:
            self._kernel_depth -= 1
        self._note_peak()

    def take_peak(self) -> Peak:
        """The peak since the last call."""
        peak, self.peak = self.peak, Peak()
        self._note_peak()
        return peak

    def _free(self, key: int) -> None:
        self.allocated -= self._sizes.pop(key)
        del self._storages[key]
        self._named.pop(key, None)

    def _note_peak(self) -> None:
        if not self._kernel_depth and self.allocated > self.peak.bytes:
            self.peak = Peak(
                self.allocated, call_site(), [name for key, name in self._named.items() if self._sizes[key]]
            )


memory = MemoryTrace()  # of this process's one device
