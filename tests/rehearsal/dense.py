"""Stand-ins for Transformer Engine's matrix products, RMSNorm and Adam. All compute in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tests.rehearsal.enums import TORCH_DTYPES


def _product(a: Tensor, transpose_a: bool, b: Tensor, transpose_b: bool) -> Tensor:
    """cuBLAS's column-major A x B, which for row-major tensors is B @ A."""
    assert a.is_contiguous() and b.is_contiguous(), "cuBLAS would read a strided operand wrongly"
    assert a.dtype == b.dtype, f"cuBLAS cannot multiply {a.dtype} by {b.dtype}"
    left, right = b.flatten(0, -2).float(), a.flatten(0, -2).float()
    product = (left.T if transpose_b else left) @ (right.T if transpose_a else right)
    return product if transpose_b else product.view(*b.shape[:-1], product.shape[-1])


def _store(product: Tensor, out: Tensor, accumulate: bool) -> None:
    if accumulate:
        out.add_(product.view(out.shape))
    else:
        out.copy_(product.view(out.shape))


def generic_gemm(
    a: Tensor,
    transpose_a: bool,
    b: Tensor,
    transpose_b: bool,
    out: Tensor | None,
    quantizer: object,
    out_dtype: int | None,
    bias: Tensor | None,
    bias_dtype: int,
    gelu: bool,
    gelu_input: Tensor | None,
    grad: bool,
    workspace: Tensor,
    workspace_size: int,
    accumulate: bool,
    split_accumulator: bool,
    *,
    alpha: float,
    comm_overlap: object,
    **unused: Any,
) -> tuple[Tensor, Tensor | None, None, None]:
    """The product, and with `grad` the bias's gradient."""
    assert quantizer is None and comm_overlap is None and not gelu and alpha == 1
    product, bias_grad = _product(a, transpose_a, b, transpose_b), None
    if bias is not None and bias.numel():
        if grad:
            bias_grad = b.flatten(0, -2).float().sum(0).to(bias.dtype)
        else:
            product += bias
    if out is None:
        out = torch.empty_like(product, dtype=a.dtype if out_dtype is None else TORCH_DTYPES[out_dtype])
    _store(product, out, accumulate)
    return out, bias_grad, None, None


def te_general_grouped_gemm(
    a: list[Tensor],
    transpose_a: bool,
    b: list[Tensor],
    transpose_b: bool,
    out: list[Tensor],
    out_dtype: int,
    rows: list[int],
    bias: list[Tensor],
    bias_dtype: int,
    single_output: bool,
    gelu_input: list[Tensor],
    grad: bool,
    workspaces: list[Tensor],
    workspace_size: int,
    accumulate: bool,
    *unused: Any,
) -> list[Tensor]:
    """One product for each expert. With `single_output` they fill consecutive `rows` of one tensor."""
    assert not any(each.numel() for each in bias), "no model's experts have a bias"
    outs = out[0].flatten(0, -2).split(list(rows)) if single_output else out
    for a_part, b_part, out_part in zip(a, b, outs, strict=True):
        _store(_product(a_part, transpose_a, b_part, transpose_b), out_part, accumulate)
    return bias


def _grouped_gemm_shapes(*args: Any) -> list[Tensor]:
    """The caller allocates the outputs, and a full-size model has too many experts to walk through."""
    return args[7]  # the bias


def rmsnorm_fwd(
    x: Tensor,
    weight: Tensor,
    eps: float,
    out: Tensor | None,
    quantizer: object,
    out_dtype: int,
    sm_margin: int,
    zero_centered: bool,
) -> tuple[Tensor, None, Tensor]:
    """The normalised `x` [..., H], and each row's inverse root mean square."""
    assert out is None and quantizer is None
    inverse_rms = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    normalised = x.float() * inverse_rms * (weight.float() + zero_centered)
    return normalised.to(TORCH_DTYPES[out_dtype]).contiguous(), None, inverse_rms.flatten().clone()


def rmsnorm_bwd(
    grad: Tensor, x: Tensor, inverse_rms: Tensor, weight: Tensor, sm_margin: int, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and of the weight."""
    width, inverse_rms = x.shape[-1], inverse_rms.view(-1, 1)
    unit, grad = x.float().reshape(-1, width) * inverse_rms, grad.float().reshape(-1, width)
    unit_grad = grad * (weight.float() + zero_centered)
    x_grad = inverse_rms * (unit_grad - unit * (unit_grad * unit).mean(-1, keepdim=True))
    return x_grad.to(x.dtype).view(x.shape), (grad * unit).sum(0).to(weight.dtype)


def multi_tensor_adam(
    chunk_size: int,
    skip_flag: Tensor,
    tensor_lists: list[list[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    decoupled_decay: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """AdamW, in place, on lists of gradients, float32 weights, first moments and second moments."""
    assert decoupled_decay and bias_correction
    for grad, weight, mean, square in zip(*tensor_lists, strict=True):
        assert all(
            each.is_contiguous() and each.shape == weight.shape for each in (grad, weight, mean, square)
        )
        assert weight.dtype == mean.dtype == square.dtype == torch.float32
        mean.lerp_(grad, 1 - beta1)
        square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        denominator = (square / (1 - beta2**step)).sqrt_().add_(eps)
        weight.mul_(1 - lr * weight_decay).addcdiv_(mean, denominator, value=-lr / (1 - beta1**step))


KERNELS = (generic_gemm, te_general_grouped_gemm, rmsnorm_fwd, rmsnorm_bwd, multi_tensor_adam)
SHAPES_ONLY: dict[str, Callable[..., Any]] = {
    "te_general_grouped_gemm": _grouped_gemm_shapes,
    "multi_tensor_adam": lambda *args: None,  # in place
}
