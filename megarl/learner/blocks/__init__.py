"""How Megatron builds each kind of block: the table, with one file for each entry."""

from typing import Any

from megarl.config.schema import Config
from megarl.learner.blocks.attention import AttentionBuilder
from megarl.learner.blocks.builder import BlockBuilder
from megarl.learner.blocks.clamped_experts import ClampedExpertsBuilder
from megarl.learner.blocks.compressed_attention import CompressedAttentionBuilder
from megarl.learner.blocks.delta_net import DeltaNetBuilder
from megarl.learner.blocks.dense_mlp import DenseMLPBuilder
from megarl.learner.blocks.experts import ExpertsBuilder
from megarl.learner.blocks.gated_attention import GatedAttentionBuilder
from megarl.learner.blocks.gated_experts import GatedExpertsBuilder
from megarl.learner.blocks.latent_attention import LatentAttentionBuilder
from megarl.learner.blocks.limited_experts import LimitedExpertsBuilder
from megarl.learner.blocks.mamba import MambaBuilder
from megarl.learner.blocks.sink_attention import SinkAttentionBuilder
from megarl.learner.blocks.sparse_attention import SparseAttentionBuilder
from megarl.learner.blocks.squared_relu import SquaredReluExpertsBuilder, SquaredReluMLPBuilder
from megarl.learner.blocks.wide_norm_attention import WideNormAttentionBuilder
from megarl.models import Architecture
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.block import Block
from megarl.models.blocks.clamped_experts import ClampedExperts
from megarl.models.blocks.compressed_attention import CompressedAttention
from megarl.models.blocks.delta_net import DeltaNet
from megarl.models.blocks.dense_mlp import DenseMLP
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.gated_attention import GatedAttention
from megarl.models.blocks.gated_experts import GatedExperts
from megarl.models.blocks.latent_attention import LatentAttention
from megarl.models.blocks.limited_experts import LimitedExperts
from megarl.models.blocks.mamba import Mamba
from megarl.models.blocks.sink_attention import SinkAttention
from megarl.models.blocks.sparse_attention import SparseAttention
from megarl.models.blocks.squared_relu import SquaredReluExperts, SquaredReluMLP
from megarl.models.blocks.wide_norm_attention import WideNormAttention

BUILDERS: dict[type[Block], type[BlockBuilder[Any]]] = {
    Attention: AttentionBuilder,
    DenseMLP: DenseMLPBuilder,
    Experts: ExpertsBuilder,
    LatentAttention: LatentAttentionBuilder,
    DeltaNet: DeltaNetBuilder,
    GatedAttention: GatedAttentionBuilder,
    GatedExperts: GatedExpertsBuilder,
    SparseAttention: SparseAttentionBuilder,
    Mamba: MambaBuilder,
    SquaredReluMLP: SquaredReluMLPBuilder,
    SquaredReluExperts: SquaredReluExpertsBuilder,
    SinkAttention: SinkAttentionBuilder,
    ClampedExperts: ClampedExpertsBuilder,
    WideNormAttention: WideNormAttentionBuilder,
    CompressedAttention: CompressedAttentionBuilder,
    LimitedExperts: LimitedExpertsBuilder,
}


def block_builders(config: Config, architecture: Architecture) -> dict[Block, BlockBuilder[Any]]:
    """A builder for each of the model's distinct blocks.

    A subclass is a kind of its own. It never gets its parent's builder, which would ignore what it adds.
    """
    for block in architecture.distinct_blocks:
        if type(block) not in BUILDERS:
            raise LookupError(f"{type(block).__name__} is not in BUILDERS, in megarl/learner/blocks")
    return {
        block: BUILDERS[type(block)](block, architecture, config) for block in architecture.distinct_blocks
    }
