"""`torch_memory_saver`, with which SGLang releases and resumes its GPU memory for colocation.

On a GPU a release unmaps all that was allocated under a tag, and a resume maps fresh memory there. A CPU has
nothing to gain from that, so both overwrite the same tensors with NaN. Whatever would be lost on a GPU is
then lost here too, and any use of it shows.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.utils import torch_memory_saver_adapter as adapter
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

type _Storages = weakref.WeakSet[UntypedStorage]


def stand_in() -> None:
    package = SimpleNamespace(configure_subprocess=contextlib.nullcontext)
    vars(adapter).update(torch_memory_saver=package, _memory_saver=MemorySaver(), import_error=None)
    vars(torch.cuda)["synchronize"] = lambda device=None: None  # a release ends with it, on any device


class MemorySaver:
    """The methods of `torch_memory_saver` that SGLang calls on a server without CUDA graphs."""

    enabled = True

    def __init__(self) -> None:
        self._tagged: dict[str, _Storages] = defaultdict(weakref.WeakSet)

    @contextlib.contextmanager
    def region(self, tag: str, enable_cpu_backup: bool = False) -> Iterator[None]:
        """Put what the block allocates under a tag. With a backup, it survives a release."""
        with contextlib.nullcontext() if enable_cpu_backup else _Allocations(self._tagged[tag]):
            yield

    def pause(self, tag: str) -> None:
        for storage in self._tagged[tag]:
            # NaN in every floating-point type, and -1 as an integer.
            torch.empty(0, dtype=torch.uint8).set_(storage).fill_(0xFF)

    resume = pause  # what was written in between is lost too


class _Allocations(TorchDispatchMode):
    """Collects the storages that operations create."""

    def __init__(self, storages: _Storages) -> None:
        super().__init__()
        self._storages = storages

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, in order to keep it out of this class

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # `torch.tensor` builds its result first, and then passes it through `lift_fresh`.
        given = set() if func is torch.ops.aten.lift_fresh.default else _storages_in((args, kwargs))
        self._storages.update(_storages_in(result) - given)
        return result


def _storages_in(values: Any) -> set[UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return {tensor.untyped_storage() for tensor in tensors if tensor.is_cpu}
