"""How Megatron builds each kind of block: the table, with one file for each entry."""

from typing import Any

from megarl.config.schema import Config
from megarl.learner.blocks.attention import AttentionBuilder
from megarl.learner.blocks.builder import BlockBuilder
from megarl.learner.blocks.dense_mlp import DenseMLPBuilder
from megarl.learner.blocks.experts import ExpertsBuilder
from megarl.learner.blocks.latent_attention import LatentAttentionBuilder
from megarl.models import Architecture
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.block import Block
from megarl.models.blocks.dense_mlp import DenseMLP
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.latent_attention import LatentAttention

BUILDERS: dict[type[Block], type[BlockBuilder[Any]]] = {
    Attention: AttentionBuilder,
    DenseMLP: DenseMLPBuilder,
    Experts: ExpertsBuilder,
    LatentAttention: LatentAttentionBuilder,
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
