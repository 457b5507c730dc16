"""Loader tracing: learning a server rank's layout by watching the model's own `load_weights`.

SGLang shards, fuses and transposes each family's weights in its own way. megarl keeps no table of that.
It passes `load_weights` tensors that have no data, and that only remember which boxes of the checkpoint
they stand for. Slices, splits, transposes and concatenations carry the boxes along. A copy into a parameter
then shows which box this rank needs, and where it lands.

Take rank 1 of 2, which loads an 8 x 4 `up_proj` into the lower half of its fused 8 x 4 `gate_up_proj`:

    loader                                      tracer
    w = checkpoint["up_proj"]                   w stands for rows 0-7 of up_proj
    w = w.narrow(0, 4, 4)                       w stands for rows 4-7
    gate_up_proj.data[4:8].copy_(w)             Need(rows 4-7, "gate_up_proj", offset=16, stride=(4, 1))

Later syncs receive that box straight into that view. If the loader does arithmetic on a tensor, its boxes
cannot be followed. The rank then needs all of it, and passes it through `load_weights` in every sync. The
same goes for a tensor whose parameter ends up holding other values, such as -exp(A_log) or rounded ones: a
delta must be applied to the very values that were last sent.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from megarl.models.boxes import Box
from megarl.weights.formats.safetensors import TensorSpec
from megarl.weights.sync.traced import Traced, follow

aten = torch.ops.aten
CACHE_SCALES = (".k_scale", ".v_scale")  # an FP8 server has these for its KV cache, and the learner has none


class Need(NamedTuple):
    """A box that this rank reads, and where in a parameter it lands."""

    box: Box
    parameter: str | None  # None: the loader computes with the tensor, so it needs all of it
    offset: int = 0  # of the box's first element within the parameter, in elements
    stride: tuple[int, ...] = ()


class Padding(NamedTuple):
    """A view of a parameter that the loader fills with a constant."""

    parameter: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    value: Any


@dataclass(frozen=True)
class LoaderTrace:
    """What one server rank's `load_weights` was seen to do."""

    needs: list[Need]
    derived: list[str]  # tensors that must also pass through `load_weights`, which derives things from them
    uncovered: list[str]  # parameters that the loader leaves unwritten, in whole or in part
    rounded: dict[str, torch.dtype] = field(default_factory=dict)  # tensors that it casts to a narrower type
    padding: list[Padding] = field(default_factory=list)


def trace(model: Any, tensors: Iterable[TensorSpec]) -> LoaderTrace:
    """Run the model's loader on stand-ins for these tensors, and report what it reads and writes.

    The loader's other effects are real: it zeroes padding, and may spoil the weights until the next sync.
    """
    whole = {name: Traced.whole(name, shape, getattr(torch, dtype)) for name, dtype, shape in tensors}
    with _Tracer(model) as tracer:
        model.load_weights(list(whole.items()))
    # SGLang marks the modules that must never be written to behind the loader's back.
    guarded = any(getattr(module, "_direct_weight_update_error", None) for module in model.modules())
    derived = {need.box.name for need in tracer.needs if guarded or need.parameter in tracer.read}
    transformed = tracer.read & tracer.overwritten
    opaque = tracer.opaque | tracer.rounded.keys()
    opaque |= {need.box.name for need in tracer.needs if need.parameter in transformed}
    needs = [need for need in dict.fromkeys(tracer.needs) if need.box.name not in opaque]
    needs += [Need(Box.whole(name, tuple(whole[name].shape)), None) for name in sorted(opaque)]
    parameters = tracer.parameters.items()
    unfilled = (name for name, value in parameters if sum(tracer.written[name].values()) < value.numel())
    uncovered = [name for name in unfilled if not name.endswith(CACHE_SCALES)]
    replayed = [name for name in whole if name in derived or name in opaque]
    return LoaderTrace(needs, replayed, uncovered, tracer.rounded, tracer.padding)


class _Tracer(TorchDispatchMode):
    """Sees every torch operator that the loader calls, and stands in for those on traced tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.parameters = dict(model.named_parameters())
        self.needs: list[Need] = []
        self.padding: list[Padding] = []
        # For each parameter, the size of each distinct view of it that was written.
        self.written: dict[str, dict[object, int]] = {name: {} for name in self.parameters}
        self.read: set[str] = set()  # parameters from which the loader computed something
        self.opaque: set[str] = set()  # checkpoint tensors whose boxes could not be followed
        self.overwritten: set[str] = set()  # parameters into which it wrote what it had computed
        self.rounded: dict[str, torch.dtype] = {}
        # By storage, its parameters' bytes. It has several if SGLang has fused them for one kernel.
        self._spans: dict[int, dict[str, range]] = defaultdict(dict)
        for name, value in self.parameters.items():
            self._spans[value.untyped_storage().data_ptr()][name] = _span(value)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, func.overloadpacket
        inputs = tree_leaves((args, kwargs))
        owners = self._owners(args[0]) if op in (aten.copy_, aten.fill_, aten.zero_) else []
        target = owners[0] if owners else None  # the parameter that this operator writes
        if target:
            self.written[target][args[0].storage_offset(), args[0].shape] = args[0].numel()
        if not func.is_view and not op.__name__.endswith("_like"):
            operands = inputs[1:] if target else inputs
            self.read.update(owner for x in operands for owner in self._owners(x))
        names = {patch.box.name for x in inputs if isinstance(x, Traced) for patch in x.patches}
        if not any(isinstance(x, Traced) for x in inputs):
            if func._schema.is_mutable and op not in (aten.fill_, aten.zero_):  # those two write padding
                self.overwritten.update(self._owners(kwargs.get("out", args[0])))
            elif target:
                view, value = args[0], args[1] if op is aten.fill_ else 0
                offset = view.storage_offset() - self.parameters[target].storage_offset()
                self.padding.append(Padding(target, view.shape, view.stride(), offset, value))
            return func(*args, **kwargs)
        if target and op is aten.copy_ and args[0].shape == args[1].shape:
            self._record(target, args[0], args[1])
            return args[0]
        # Any other write of traced data, or a read of one of its values, loses track of the boxes.
        if func._schema.is_mutable or op is aten._local_scalar_dense:
            self.opaque |= names
            return kwargs.get("out", args[0]) if func._schema.is_mutable else 0
        # Run the operator on meta tensors for its outputs' shapes, and carry the patches over to those.
        blanks = tree_map_only(
            torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), args
        )
        result = func(*blanks, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))
        outputs = tree_leaves(result)
        if (patches := follow(func, args, outputs)) is None:
            self.opaque |= names
        each = iter(patches or [[] for _ in outputs])
        return tree_map_only(torch.Tensor, lambda x: Traced(x.shape, x.dtype, next(each)), result)

    def _owners(self, x: object) -> list[str]:
        """The names of the parameters whose memory `x` views."""
        if not isinstance(x, torch.Tensor) or isinstance(x, Traced) or not x.numel():
            return []
        span, spans = _span(x), self._spans.get(x.untyped_storage().data_ptr(), {})
        return [name for name, own in spans.items() if span.start < own.stop and own.start < span.stop]

    def _record(self, parameter: str, view: torch.Tensor, source: Traced) -> None:
        """Note a need for each box of `source`, which the loader copies into `view` of a parameter."""
        origin = int(view.storage_offset() - self.parameters[parameter].storage_offset())
        for box, axes, at in source.patches:
            offset = origin + sum(index * step for index, step in zip(at, view.stride(), strict=True))
            steps = dict(zip(axes, view.stride(), strict=True))
            stride = tuple(steps.get(axis, 1) for axis in range(len(box.shape)))
            self.needs.append(Need(box, parameter, offset, stride))
            if not _holds(view.dtype, source.dtype):
                self.rounded[box.name] = view.dtype


def _holds(held: torch.dtype, sent: torch.dtype) -> bool:
    """Whether one type has all the values of another. FP8's codes mean nothing in any other type."""
    return held == sent if 1 in (held.itemsize, sent.itemsize) else torch.promote_types(sent, held) == held


def _span(x: torch.Tensor) -> range:
    """The bytes of its storage from a tensor's first element to its last."""
    first = int(x.storage_offset())
    last = first + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return range(first * x.itemsize, (last + 1) * x.itemsize)
