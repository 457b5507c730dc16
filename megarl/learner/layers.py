"""The modules that blocks are built from, on each back end.

Transformer Engine fuses a norm into the linear layer after it, and so names the norm's weight differently.
The `torch` back end maps its keys to those names, so both read and write the same checkpoints.
"""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import get_backend
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor

from megarl.learner.attention import EngineAttention, PackedAttention
from megarl.models import Architecture


class RMSNorm(torch.nn.RMSNorm):
    """torch's RMSNorm, marked so that its gradient is summed under sequence parallelism.

    Megatron's own wrapper of torch's norm lacks that mark.
    """

    returns_residual = False

    def __init__(self, config: Any, hidden_size: int, eps: float, **unused: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel
        self.zero_centred: bool = config.layernorm_zero_centered_gamma

    def forward(self, x: Tensor) -> Tensor:
        if not self.zero_centred:
            return super().forward(x)
        scale = 1 + self.weight.float()  # in half precision the sum would lose a small weight
        return torch.nn.functional.rms_norm(x.float(), self.normalized_shape, scale, self.eps).to(x.dtype)


class LayerParts:
    """The module classes that one back end builds blocks from. `implementation` is its name in Megatron.

    With `adapted`, no norm is fused into a linear layer, so that a LoRA adapter sees that layer's input.
    """

    def __init__(self, implementation: str, architecture: Architecture, adapted: bool) -> None:
        self.provider = provider = get_backend(implementation)
        fused = provider.fuse_layernorm_and_linear()
        self.column, self.row = provider.column_parallel_linear(), provider.row_parallel_linear()
        self.norm = provider.layer_norm(rms_norm=True) if fused else RMSNorm
        joined = fused and not adapted
        self.norm_before = IdentityOp if joined else self.norm
        self.column_after_norm = provider.column_parallel_layer_norm_linear() if joined else self.column
        self.down = provider.linear() if fused else self.column
        self.core = EngineAttention if fused else PackedAttention
        scale = architecture.residual_scale
        self.add_residual = get_bias_dropout_add if scale == 1 else _scaled_residual(scale)

    def mixer_layer(self, norm: Any, mixer: ModuleSpec, keys: dict[str, str]) -> ModuleSpec:
        """A block of a norm and attention, or its like. `keys` renames prefixes of its checkpoint keys."""
        return _layer(keys, input_layernorm=norm, self_attention=mixer, self_attn_bda=self.add_residual)

    def mlp_layer(self, norm: Any, mlp: Any, keys: dict[str, str]) -> ModuleSpec:
        """A block of a norm and an MLP, dense or routed."""
        return _layer(keys, pre_mlp_layernorm=norm, mlp=mlp, mlp_bda=self.add_residual)


def _layer(keys: dict[str, str], **modules: Any) -> ModuleSpec:
    submodules = TransformerLayerSubmodules(sharded_state_dict_keys_map=keys, **modules)
    return ModuleSpec(TransformerLayer, submodules=submodules)


def _scaled_residual(scale: float) -> Callable[..., Any]:
    """A stand-in for `get_bias_dropout_add` that adds `scale` x a block's output to the residual.

    It serves models with neither bias nor dropout.
    """

    def add(output_and_bias: tuple[Tensor, None], residual: Tensor, dropout: float) -> Tensor:
        return torch.add(residual, output_and_bias[0], alpha=scale)

    return lambda training, fused: add
