"""Tensors without data that remember their boxes through slices, splits, transposes and concatenations."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from megarl.models.boxes import Box

aten = torch.ops.aten


class Patch(NamedTuple):
    """A box of the checkpoint, and where it lies within a traced tensor."""

    box: Box
    axes: tuple[int, ...]  # for each dimension of the traced tensor, the box's axis that runs along it
    at: tuple[int, ...]  # the index in the traced tensor at which the box begins


class Traced(torch.Tensor):
    """A tensor without data that knows which boxes of the checkpoint it is made of.

    It claims to be on the meta device, which keeps SGLang's loaders on the calling thread, where the tracer
    sees them.
    """

    patches: list[Patch]

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, patches: list[Patch]) -> "Traced":
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("meta"))
        self.patches = patches
        return self

    @classmethod
    def whole(cls, name: str, shape: Sequence[int], dtype: torch.dtype) -> "Traced":
        box = Box.whole(name, tuple(shape))
        return cls(shape, dtype, [Patch(box, tuple(range(len(shape))), box.start)])

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: object, **__: object) -> None:  # type: ignore[override]
        raise RuntimeError(f"{func} was called on a traced tensor outside the tracing thread")


def follow(func: Any, args: Sequence[Any], outputs: list[torch.Tensor]) -> list[list[Patch]] | None:
    """Carry patches through one operator. Returns each output's, or None if it does more than move boxes."""
    op, x = func.overloadpacket, args[0]

    def dim(position: int) -> int:
        """The argument at `position`, which names a dimension, with its default and sign resolved."""
        ndim = outputs[0].ndim if op is aten.cat else x.ndim
        return (args[position] if len(args) > position else 0) % ndim

    if op is aten.cat and all(isinstance(part, Traced) for part in x):
        return [_joined(x, dim(1))]
    if not isinstance(x, Traced):
        return None
    if op in (aten.clone, aten.detach, aten.alias) or (op is aten._to_copy and outputs[0].dtype == x.dtype):
        return [x.patches]
    if op is aten.slice and (len(args) < 5 or args[4] == 1):
        start = slice(args[2] if len(args) > 2 else None, None).indices(x.shape[dim(1)])[0]
        return [_narrowed(x, dim(1), start, outputs[0].shape[dim(1)])]
    if op in (aten.split, aten.split_with_sizes):
        sizes = [output.shape[dim(2)] for output in outputs]
        return [_narrowed(x, dim(2), sum(sizes[:i]), size) for i, size in enumerate(sizes)]
    if op is aten.select:
        return [_selected(x, dim(1), args[2] % x.shape[dim(1)])]
    if op is aten.unbind:
        return [_selected(x, dim(1), index) for index in range(len(outputs))]
    if op is aten.t:
        return [_permuted(x.patches, range(x.ndim)[::-1])]
    if op is aten.transpose:
        order = list(range(x.ndim))
        order[dim(1)], order[dim(2)] = dim(2), dim(1)
        return [_permuted(x.patches, order)]
    return None


def _put(values: Sequence[int], index: int, value: int) -> tuple[int, ...]:
    """A copy of `values` with one item replaced."""
    return (*values[:index], value, *values[index + 1 :])


def _narrowed(x: Traced, dim: int, start: int, length: int) -> list[Patch]:
    patches = []
    for box, axes, at in x.patches:
        axis = axes[dim]
        first, end = max(start, at[dim]), min(start + length, at[dim] + box.shape[axis])
        if first < end:
            origin = _put(box.start, axis, box.start[axis] + first - at[dim])
            part = Box(box.name, origin, _put(box.shape, axis, end - first))
            patches.append(Patch(part, axes, _put(at, dim, first - start)))
    return patches


def _selected(x: Traced, dim: int, index: int) -> list[Patch]:
    return _permuted(_narrowed(x, dim, index, 1), [d for d in range(x.ndim) if d != dim])


def _permuted(patches: Iterable[Patch], dims: Sequence[int]) -> list[Patch]:
    return [Patch(box, tuple(axes[d] for d in dims), tuple(at[d] for d in dims)) for box, axes, at in patches]


def _joined(parts: Iterable[Traced], dim: int) -> list[Patch]:
    patches, start = [], 0
    for part in parts:
        patches += [patch._replace(at=_put(patch.at, dim, patch.at[dim] + start)) for patch in part.patches]
        start += part.shape[dim]
    return patches
