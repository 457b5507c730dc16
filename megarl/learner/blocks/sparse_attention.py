"""Sparse attention in Megatron."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.experimental_attention_variant import absorbed_mla, dsa
from torch import Tensor

from megarl.cpu.megatron_gaps import fill_gaps
from megarl.learner.blocks.latent_attention import LATENT_NORM_KEYS, LatentAttentionBuilder
from megarl.learner.layers import LayerParts
from megarl.models.blocks.sparse_attention import SparseAttention


class IndexerLinear(torch.nn.Linear):
    """A frozen layer that every rank holds whole, with the interface of Megatron's."""

    def __init__(self, inputs: int, outputs: int, *, config: Any, **unused: Any) -> None:
        super().__init__(inputs, outputs, bias=False, dtype=config.params_dtype)
        self.requires_grad_(False)

    def forward(self, x: Tensor) -> Any:
        return super().forward(x), None


class IndexerNorm(torch.nn.LayerNorm):
    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.requires_grad_(False)


class SparseSelfAttention(absorbed_mla.AbsorbedMLASelfAttention):
    """Megatron's, with the repair of the rotary key's gradient that `LatentSelfAttention` has."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if len(self.linear_kv_down_proj.weight) < self.config.kv_lora_rank + self.config.qk_pos_emb_head_dim:
            self.linear_kv_down_proj.register_forward_hook(_to_whole_columns)


def _to_whole_columns(linear: Any, args: Any, outputs: tuple[Tensor, None]) -> tuple[Tensor, None]:
    whole = tensor_parallel.gather_from_tensor_model_parallel_region(outputs[0])
    return tensor_parallel.scatter_to_sequence_parallel_region(whole), None


class SparseAttentionBuilder(LatentAttentionBuilder):
    symbol = "D"
    slot = "dsa_layer"

    def fields(self) -> dict[str, Any]:
        block = self.block
        assert isinstance(block, SparseAttention)
        return (
            super().fields()
            | self._schedule()
            | {
                "experimental_attention_variant": "dsa",
                "dsa_indexer_n_heads": block.index_heads,
                "dsa_indexer_head_dim": block.index_dim,
                "dsa_indexer_topk": block.top_keys,
                "dsa_indexer_rope_interleaved": block.index_interleaved,
                "dsa_indexer_rotate_activation": False,  # a rotation that serves only quantisation
                "dsa_indexer_k_norm_epsilon": 1e-6,
                "dsa_indexer_weights_proj_output_dtype": "fp32",
                "dsa_indexer_weights_proj_use_quantization": False,
                "cp_comm_type": "allgather",
            }
        )

    def tuning(self) -> dict[str, Any]:
        return {"dsa_kernel_backend": "tilelang" if self.config.run.device == "cuda" else "none"}

    def spec(self, parts: LayerParts) -> ModuleSpec:
        fill_gaps()
        indexer = dsa.DSAIndexerSubmodules(
            linear_wq_b=IndexerLinear,
            linear_wk=IndexerLinear,
            k_norm=IndexerNorm,
            linear_weights_proj=IndexerLinear,
        )
        core = dsa.DSAttentionSubmodules(indexer=ModuleSpec(dsa.DSAIndexer, submodules=indexer))
        # The norms are never fused into the next layer, as the indexer and attention read their outputs.
        submodules = absorbed_mla.AbsorbedMLASelfAttentionSubmodules(
            linear_q_proj=parts.column,
            linear_q_down_proj=parts.down,
            q_layernorm=parts.norm,
            linear_q_up_proj=parts.column,
            linear_kv_down_proj=parts.down,
            kv_layernorm=parts.norm,
            linear_kv_up_proj=parts.column,
            core_attention=ModuleSpec(dsa.DSAttention, submodules=core),
            linear_proj=parts.row,
        )
        attention = ModuleSpec(SparseSelfAttention, {"attn_mask_type": AttnMaskType.causal}, submodules)
        return parts.mixer_layer(parts.norm, attention, LATENT_NORM_KEYS)

    def _schedule(self) -> dict[str, int]:
        """Which layers have an indexer: the first few, and then every so many. Megatron counts blocks."""
        blocks = [each for each in self.architecture.blocks if isinstance(each.block, SparseAttention)]
        reuses = [each.block.continues_stage is not None for each in blocks]
        if not any(reuses):
            return {}
        first = reuses.index(True)
        every = [*reuses[first:], False].index(False) + 1
        return {"dsa_indexer_topk_freq": 2 * every, "dsa_indexer_skip_topk_offset": 2 * first - 1}
