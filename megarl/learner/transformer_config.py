"""Megatron's `TransformerConfig`, from the model's architecture and the run's config."""

from collections.abc import Iterable
from typing import Any

import torch
from megatron.core.tensor_parallel import layers as parallel_layers
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.enums import AttnBackend

from megarl.config.schema import Config
from megarl.errors import MegarlError
from megarl.learner.blocks import block_builders
from megarl.models import Architecture


def transformer_config(config: Config, architecture: Architecture) -> TransformerConfig:
    """Build Megatron's config: our tuning defaults, then the `megatron` section, then the derived fields."""
    _check_apex(config.learner.backend, config.megatron)
    fields = tuning_fields(config, architecture) | config.megatron | derived_fields(config, architecture)
    kind = MLATransformerConfig if architecture.latent else TransformerConfig
    try:
        if isinstance(backend := fields.get("attention_backend"), str):
            fields["attention_backend"] = AttnBackend[backend]
        return kind(**fields)
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        given = f" (the megatron section sets {', '.join(config.megatron)})" if config.megatron else ""
        raise MegarlError(f"Megatron refuses these settings{given}: {error!r}") from error


def derived_fields(config: Config, architecture: Architecture) -> dict[str, Any]:
    """The fields that decide what the model computes, which the `megatron` section cannot set."""
    parallel, dtype = config.parallel, getattr(torch, config.model.dtype)
    fields = {
        "transformer_impl": "local" if config.learner.backend == "torch" else "transformer_engine",
        "is_hybrid_model": True,
        "num_layers": len(architecture.blocks),
        "hidden_size": architecture.hidden_size,
        "normalization": "RMSNorm",
        "layernorm_epsilon": architecture.norm_eps,
        "layernorm_zero_centered_gamma": architecture.zero_centred_norms,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "perform_initialization": False,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "calculate_per_token_loss": True,  # so that Megatron divides by nothing
        "variable_seq_lengths": True,
        "tensor_model_parallel_size": parallel.tp,
        "sequence_parallel": parallel.tp > 1,
        "pipeline_model_parallel_size": parallel.pp,
        "virtual_pipeline_model_parallel_size": parallel.vpp,
        "context_parallel_size": parallel.cp,
        "expert_model_parallel_size": parallel.ep,
        "expert_tensor_parallel_size": parallel.etp,
        "moe_token_dispatcher_type": "flex" if config.learner.dispatcher == "deepep" else "alltoall",
    }
    return fields | _agreed(builder.fields() for builder in block_builders(config, architecture).values())


def tuning_fields(config: Config, architecture: Architecture) -> dict[str, Any]:
    """The fields that decide only speed and memory, which the `megatron` section may override."""
    engine = config.learner.backend == "transformer_engine"
    fields: dict[str, Any] = {
        # Add each weight's gradient straight into its float32 buffer. Megatron's own layers need Apex for it.
        "gradient_accumulation_fusion": engine or parallel_layers._grad_accum_fusion_available,
        # Once a stage has sent its output on, the backward pass needs only that output's graph.
        "deallocate_pipeline_outputs": True,
        # True waits for the whole device after each send and receive, as only old versions of torch need.
        "batch_p2p_sync": False,
        "bias_activation_fusion": engine,
    }
    fields |= {
        name: False for each in architecture.distinct_blocks for name in each.refused_fields.keys() & fields
    }
    fields |= _agreed(builder.tuning() for builder in block_builders(config, architecture).values())
    if config.learner.recompute:
        fields |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}
    return fields


def _agreed(blocks_fields: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Merge the blocks' fields. Megatron has one config for all, so they must not differ on any."""
    merged: dict[str, Any] = {}
    for fields in blocks_fields:
        for name, value in fields.items():
            if merged.setdefault(name, value) != value:
                raise MegarlError(f"the model's blocks need {name} to be both {merged[name]} and {value}")
    return merged


def _check_apex(backend: str, section: dict[str, object]) -> None:
    fuses = backend == "torch" and section.get("gradient_accumulation_fusion")
    if fuses and not parallel_layers._grad_accum_fusion_available:
        raise MegarlError(
            "megatron.gradient_accumulation_fusion needs Apex with its CUDA extensions, "
            "or learner.backend: transformer_engine"
        )
