"""One rank of a large job on a fake GPU: CUDA tensors have only shapes, and the other ranks are imagined.

CPU tensors stay real, since Megatron computes with their values. Only large ones are fake too, as an
offloaded optimizer's state would not fit.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.rehearsal import read_back
from tests.rehearsal.memory_trace import memory
from tests.rehearsal.operand_checks import check_allocated, check_collective

aten = torch.ops.aten
_LARGEST_REAL = 1 << 20  # elements in a host tensor


@contextlib.contextmanager
def fake_rank(rank: int, world_size: int) -> Iterator[None]:
    """Use it once, in a function that `run_on_fake_gpu` runs."""
    with _FakeDevice(_join_imagined_ranks(rank, world_size)):
        yield


def _join_imagined_ranks(rank: int, world_size: int) -> set[str]:
    """Every group is fake. The result collects the names of those that were meant to be gloo's."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    gloo_groups: set[str] = set()
    new_fake_group = dist.new_group

    def new_group(ranks: Any = None, backend: Any = None, pg_options: Any = None, **options: Any) -> Any:
        group = new_fake_group(ranks, **options)
        if backend == "gloo" and isinstance(group, dist.ProcessGroup):
            gloo_groups.add(group.group_name)
        return group

    # Pickled objects cannot cross a fake group. Every imagined rank is taken to send what this one does.
    def all_gather_object(objects: list[Any], own: Any, group: Any = None) -> None:
        objects[:] = [own] * len(objects)

    def gather_object(obj: Any, object_gather_list: list[Any], **where: Any) -> None:
        all_gather_object(object_gather_list, obj)

    def scatter_object_list(**arguments: Any) -> None:
        arguments["scatter_object_output_list"][0] = arguments["scatter_object_input_list"][0]

    vars(dist).update(
        new_group=new_group,
        all_gather_object=all_gather_object,
        gather_object=gather_object,
        scatter_object_list=scatter_object_list,
        broadcast_object_list=lambda *args, **kwargs: None,
        barrier=lambda *args, **kwargs: None,
    )
    return gloo_groups


class _FakeDevice(TorchDispatchMode):
    """Passes only the device's operations to `FakeTensorMode`, which would make every tensor fake."""

    def __init__(self, gloo_groups: set[str]) -> None:
        super().__init__()
        self._gloo_groups = gloo_groups
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not func.is_view:
            check_allocated(func.__name__, tensors)
        if func.namespace == "c10d":
            if _group_name(args) not in self._gloo_groups:
                check_collective(func.__name__.partition(".")[0].strip("_"), tensors)
            if "coalesced" in func.__name__:  # these have no fake kernel, and write in place
                return FakeWork().boxed()
        if _runs_on_host(func, args, kwargs, tensors):
            return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            return read_back.read(args[0]).item()
        if func is aten._to_copy.default and _is_small_download(args[0], kwargs.get("device")):
            return read_back.read(args[0])
        if func is aten.copy_.default and not isinstance(args[0], FakeTensor):
            return args[0].copy_(read_back.read(args[1]))
        with self._fake_mode:
            result = func(*args, **kwargs)
        for leaf in tree_leaves(result):
            if isinstance(leaf, FakeTensor) and leaf.fake_device.type == "cuda":
                memory.add(leaf)
        return result


def _group_name(args: tuple[Any, ...]) -> str:
    boxed = (each for each in args if isinstance(each, torch.ScriptObject))
    return dist.ProcessGroup.unbox(next(boxed)).group_name


def _runs_on_host(
    func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
) -> bool:
    device = kwargs.get("device")
    if any(isinstance(tensor, FakeTensor) for tensor in tensors) or (device and device.type == "cuda"):
        return False
    return func is not aten.empty.memory_format or math.prod(args[0]) <= _LARGEST_REAL


def _is_small_download(tensor: Tensor, device: torch.device | None) -> bool:
    return device is not None and device.type == "cpu" and tensor.numel() <= _LARGEST_REAL
