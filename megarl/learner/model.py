"""Building this rank's part of the model: one `HybridModel` for each virtual pipeline stage."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import layers as parallel_layers
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.enums import AttnBackend
from torch import Tensor

from megarl.config.learner import LearnerConfig
from megarl.config.schema import Config
from megarl.learner.blocks import block_builders
from megarl.learner.layers import LayerParts
from megarl.learner.rotary import rotate_by_position
from megarl.learner.shards import names_by_tensor, weight_shards
from megarl.learner.transformer_config import transformer_config
from megarl.models import Architecture
from megarl.models.boxes import Shard
from megarl.models.parallel import is_frozen, stage_ranges

type Load = Callable[[list[Shard]], None]


def build_chunks(
    config: Config, architecture: Architecture, load: Load, device: torch.device
) -> list[HybridModel]:
    """Build and load this rank's model chunks: one for each of its virtual pipeline stages."""
    parallel, megatron_config = config.parallel, transformer_config(config, architecture)
    spec = stack_spec(config, architecture, megatron_config.transformer_impl)
    chunks = []
    for stage in range(parallel.vpp) if parallel.vpp else [None]:
        with (
            _without_apex_check(config.learner),
            _without_unfused_attention(megatron_config.attention_backend),
        ):
            chunk = HybridModel(
                megatron_config,
                spec,
                vocab_size=architecture.vocab_size + -architecture.vocab_size % parallel.tp,
                max_sequence_length=architecture.max_positions,
                hybrid_layer_pattern=_layer_pattern(config, architecture),
                position_embedding_type="rope" if architecture.rope else "none",
                share_embeddings_and_output_weights=architecture.tied,
                pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
                post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
                vp_stage=stage,
                pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            ).to(device)
        _adjust(chunk, architecture, device)
        rotate_by_position(chunk)
        chunks.append(chunk)
    load(weight_shards(chunks, architecture))
    return chunks


@contextlib.contextmanager
def _without_apex_check(learner: LearnerConfig) -> Iterator[None]:
    """Let the Transformer Engine back end fuse gradient accumulation without Apex.

    Its layers accumulate by themselves. Only Megatron's output layer demands Apex, in its constructor, and
    our head never calls that layer.
    """
    available = parallel_layers._grad_accum_fusion_available
    parallel_layers._grad_accum_fusion_available = available or learner.backend == "transformer_engine"
    try:
        yield
    finally:
        parallel_layers._grad_accum_fusion_available = available


@contextlib.contextmanager
def _without_unfused_attention(backend: AttnBackend) -> Iterator[None]:
    """Let `auto` choose between cuDNN and flash-attn, but never the kernel with quadratic memory.

    Megatron allows all three through environment variables as it builds a model, and asserts that none is
    already set otherwise. Transformer Engine reads them later, when it chooses a kernel.
    """
    if backend is not AttnBackend.auto:
        yield
        return
    os.environ.pop("NVTE_UNFUSED_ATTN", None)
    yield
    os.environ["NVTE_UNFUSED_ATTN"] = "0"


def stack_spec(config: Config, architecture: Architecture, implementation: str) -> ModuleSpec:
    """The spec of the decoder's blocks. `implementation` is Megatron's `transformer_impl`."""
    parts = LayerParts(implementation, architecture, adapted=config.lora.rank > 0)
    slots = {builder.slot: builder.spec(parts) for builder in block_builders(config, architecture).values()}
    return ModuleSpec(HybridStack, submodules=HybridStackSubmodules(final_norm=parts.norm, **slots))


def _layer_pattern(config: Config, architecture: Architecture) -> str:
    """The blocks as `HybridModel` spells them, such as `*-*E|*E*E`. A bar ends a pipeline stage."""
    builders = block_builders(config, architecture)
    return "|".join(
        "".join(builders[block].symbol for number in stage for block in architecture.layers[number])
        for stage in stage_ranges(config.parallel, architecture.num_layers)
    )


def _adjust(chunk: HybridModel, architecture: Architecture, device: torch.device) -> None:
    """Set what `HybridModel` has no argument for: RoPE's frequencies, embedding hooks and zeroed padding."""
    if (rope := architecture.rope) and not architecture.latent:  # latent attention makes its own angles
        frequencies = 1.0 / rope.base ** (torch.arange(0, rope.dims, 2, dtype=torch.float32) / rope.dims)
        chunk.rotary_pos_emb.inv_freq = (frequencies * torch.tensor(rope.stretches())).to(device)
    if chunk.pre_process:
        chunk.embedding.register_forward_hook(partial(_after_embedding, architecture), with_kwargs=True)
    for weight in chunk.parameters():
        if getattr(weight, "is_embedding_or_output_parameter", False):
            weight.detach().zero_()  # no file fills the rows that pad the vocabulary


def _after_embedding(
    architecture: Architecture, embedding: Any, args: Any, kwargs: dict[str, Any], output: Tensor
) -> Tensor:
    """A hook on the embedding, which scales its output and stops the pad token's gradient.

    `output` is [t, 1, H], this rank's sequence-parallel share of the tokens.
    """
    if architecture.pad_token is not None:
        # As transformers does. The pad token's embedding is often all zeros, where the first norm's slope is
        # 1 / sqrt(eps), so its gradient would be huge.
        tokens = kwargs["input_ids"].view(-1, len(output))[parallel_state.get_tensor_model_parallel_rank()]
        output = torch.where(tokens[:, None, None] == architecture.pad_token, output.detach(), output)
    if architecture.embedding_scale != 1:
        output = output * architecture.embedding_scale
    if embedding.config.recompute_granularity and torch.is_grad_enabled():
        # Behind a frozen embedding, a recomputed layer would otherwise get no backward pass.
        output.requires_grad_()
    return output


def freeze(chunks: list[HybridModel], architecture: Architecture, patterns: list[str]) -> None:
    """Stop the gradients of the weights whose Hugging Face names match a pattern.

    Call it before `data_parallel`, so that they get neither a gradient buffer nor Adam's state.
    """
    for tensor, names in names_by_tensor(chunks, architecture):
        if any(is_frozen(name, patterns) for name in names):
            tensor.requires_grad_(False)


def data_parallel(chunks: list[HybridModel], learner: LearnerConfig) -> list[DistributedDataParallel]:
    """Wrap the chunks in Megatron's DDP for training. Their weights move into its flat buffers."""
    options = DistributedDataParallelConfig(
        use_distributed_optimizer=True,
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=learner.overlap_grad_reduce,
        overlap_param_gather=learner.overlap_param_gather,
        bucket_size=learner.bucket_size,
    )
    megatron_config = chunks[0].config
    models = [DistributedDataParallel(megatron_config, options, chunk) for chunk in chunks]
    # Hide the token count, or Megatron would divide the gradients by it. `LossWeights` has done that.
    megatron_config.finalize_model_grads_func = lambda models, tokens, **kwargs: finalize_model_grads(
        models, **kwargs
    )
    if learner.overlap_grad_reduce:
        no_sync = [model.no_sync for model in models]
        megatron_config.no_sync_func = no_sync if len(models) > 1 else no_sync[0]
    return models
