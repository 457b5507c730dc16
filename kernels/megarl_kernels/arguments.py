"""Checks on the head's arguments. Only that of the kept ids waits for a GPU."""

import math

import torch
from torch import Tensor

from megarl_kernels.backends import DTYPES


def check_tensors(hidden: Tensor, weight: Tensor, targets: Tensor) -> None:
    if (
        (hidden.ndim, weight.ndim) != (2, 2)
        or hidden.shape[1] != weight.shape[1]
        or targets.shape != hidden.shape[:1]
    ):
        raise ValueError(
            "expected hidden [T, H], weight [V, H] and targets [T], not "
            f"{list(hidden.shape)}, {list(weight.shape)} and {list(targets.shape)}"
        )
    if hidden.dtype != weight.dtype or hidden.dtype not in DTYPES:
        raise TypeError(
            "hidden and weight must both be float32, both bfloat16 or both float16, "
            f"not {hidden.dtype} and {weight.dtype}"
        )
    if targets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"targets must be int32 or int64, not {targets.dtype}")
    if not hidden.device == weight.device == targets.device:
        raise ValueError(
            "hidden, weight and targets must be on one device, "
            f"not {hidden.device}, {weight.device} and {targets.device}"
        )


def check_positive(**numbers: float) -> None:
    for name, value in numbers.items():
        if isinstance(value, Tensor):
            raise TypeError(f"{name} must be a number, not a tensor")
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {value}")


def check_targets(targets: Tensor, vocab_size: int, padded_size: int) -> None:
    """Check that each target is in the vocabulary. On a GPU a bad one is a device-side assertion."""
    if not 0 < vocab_size <= padded_size:
        raise ValueError(
            f"vocab_size must be from 1 to the weight's {padded_size} rows (over all shards), "
            f"not {vocab_size}"
        )
    outside = (targets < 0) | (targets >= vocab_size)
    if not targets.is_cpu:
        torch._assert_async(~outside.any(), f"a target is outside the vocabulary [0, {vocab_size})")
    elif outside.any():
        row = int(outside.nonzero()[0])
        raise ValueError(
            f"target {int(targets[row])} of row {row} is outside the vocabulary [0, {vocab_size})"
        )


def check_kept_form(ids: Tensor, sizes: Tensor, targets: Tensor) -> None:
    if not (ids.is_cpu and sizes.is_cpu and {ids.dtype, sizes.dtype} <= {torch.int32, torch.int64}):
        raise TypeError(
            "kept must be two int32 or int64 tensors on the CPU, "
            f"not {ids.dtype} on {ids.device} and {sizes.dtype} on {sizes.device}"
        )
    if sizes.shape != targets.shape or (sizes < 0).any() or ids.shape != (sizes.sum(),):
        raise ValueError(
            f"kept must be ids [N] and sizes {list(targets.shape)}, none negative, that add up to N, "
            f"not {list(ids.shape)} and {list(sizes.shape)} that add up to {int(sizes.sum())}"
        )


def check_kept_ids(ids: Tensor, sizes: Tensor, targets: Tensor, vocab_size: int) -> None:
    """Check that each set is in the vocabulary and holds its target. All are on the targets' device."""
    if len(ids) and not 0 <= ids.min() <= ids.max() < vocab_size:
        raise ValueError(f"a kept id is outside the vocabulary [0, {vocab_size})")
    rows = torch.repeat_interleave(sizes, output_size=len(ids))
    wrong = rows[ids == targets[rows]].bincount(minlength=len(sizes)) != sizes.clamp(max=1)
    if wrong.any():
        row = int(wrong.nonzero()[0])
        raise ValueError(f"target {int(targets[row])} of row {row} is not in its kept set exactly once")


def check_weight_grad(weight_grad: Tensor, weight: Tensor) -> None:
    if weight_grad.shape != weight.shape or weight_grad.device != weight.device:
        raise ValueError(
            f"weight_grad must be {list(weight.shape)} on {weight.device} like the weight, "
            f"not {list(weight_grad.shape)} on {weight_grad.device}"
        )
    if weight_grad.dtype not in (torch.float32, weight.dtype):
        raise TypeError(f"weight_grad must be float32 or of the weight's type, not {weight_grad.dtype}")


def check_token_weights(token_weights: Tensor, targets: Tensor) -> None:
    if token_weights.shape != targets.shape or token_weights.device != targets.device:
        raise ValueError(
            f"token_weights must be {list(targets.shape)} on {targets.device} like the targets, "
            f"not {list(token_weights.shape)} on {token_weights.device}"
        )
    if token_weights.dtype != torch.float32:
        raise TypeError(f"token_weights must be float32, not {token_weights.dtype}")
    if token_weights.requires_grad:
        raise ValueError("token_weights gets no gradient: detach it")
