"""Which fields of Megatron's `TransformerConfig` the config's `megatron` section may set."""

import ast
import difflib
import functools
import importlib.metadata
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

_SOURCES = ("megatron/core/model_parallel_config.py", "megatron/core/transformer/transformer_config.py")
_TYPES: dict[str, tuple[type, ...]] = {"bool": (bool,), "int": (int,), "float": (int, float), "str": (str,)}

# Why a field is refused, and shell patterns for the fields. The first match counts.
_REFUSED = {
    "would switch routing replay off, or bypass it": """
        moe_enable_routing_replay moe_router_fusion moe_router_force_* moe_num_hash_layers moe_*capacity*
        moe_token_dropping moe_megakernel_* moe_virtual_expert_* moe_training_matches_inference
        mlp_chunks_for_training *cuda_graph* overlap_moe_expert_parallel_comm
    """,
    "is derived from the model's config.json": """
        num_layers hidden_size *ffn_hidden_size num_attention_heads num_query_groups kv_channels softmax_*
        normalization layernorm_* gated_linear_unit activation_func activation_func_*clamp* glu_* add_*bias*
        qk_* *_lora_rank v_head_dim rope_type rotary_* no_rope_freq mrope_section beta_* mscale* window_*
        original_max_position_embeddings multi_latent_attention experimental_attention_variant
        attn_logit_softcapping attention_output_gate attention_latent_norm_epsilon apply_residual_*
        apply_query_key_layer_scaling is_hybrid_model use_mup mtp_* enable_mhc_connections wide_residual
        num_moe_experts moe_layer_freq moe_latent_size moe_shortcut_* moe_apply_probs_on_input
        moe_shared_expert_intermediate_size moe_shared_expert_gate moe_router_*topk* moe_router_num_groups
        moe_router_score_function moe_router_pre_softmax moe_router_*bias* linear_*_dim linear_num_*_heads
        mamba_head_dim mamba_state_dim mamba_num_* dsa_indexer_* csa_* output_projection_*
        hash_moe_vocab_size mhc_num_* mhc_norm_* mhc_sinkhorn_*
    """,
    "is derived from the parallel section": """
        *_model_parallel_size *context_parallel* sequence_parallel expert_tensor_parallel_size *_shards
        *gtp_* *_cp_layout num_layers_in_* pipeline_model_parallel_layout account_for_*
        microbatch_group_size_per_vp_stage variable_seq_lengths
    """,
    "is derived from the model and learner sections": """
        params_dtype pipeline_dtype bf16 fp16 transformer_impl moe_token_dispatcher_type moe_grouped_gemm
        moe_router_dtype perform_initialization init_model_with_meta_device fp?_param gdn_kernel_backend
    """,
    "would change how the weights are stored": """
        *_glu_interleave_size moe_single_grouped_* mla_down_proj_fusion
    """,
    "would change the loss, which the algorithm section decides": """
        calculate_per_token_loss *grad_scale_func finalize_model_grads_func *_sync_func hidden_dropout
        attention_dropout moe_router_load_balancing_type moe_aux_loss_coeff moe_z_loss_coeff
        moe_input_jitter_eps defer_embedding_wgrad_compute delay_wgrad_compute
    """,
}
# Fields that end the learner unless they keep Megatron's default, in the same form.
_CRASHING = {
    "needs each rank's tokens in multiples of 8 or more, and micro-batches are not padded so": """
        fp8 fp4 fp8_output_proj cross_entropy_mxfp8_grad moe_router_padding_for_* moe_dispatch_fwd_dtype
        moe_combine_bwd_dtype use_fused_mla_* use_kitchen*
    """,
    "needs Transformer Engine's user buffers, and micro-batches of one fixed length": "tp_comm_overlap*",
    "does not work on packed sequences": "fused_single_qkv_rope",
    "needs the data loader or the forward step of Megatron's own trainer": """
        sequence_packing_scheduler pad_packed_seq_alignment num_microbatches_with_partial_*
    """,
    "needs a patched build of torch": "use_ring_exchange_p2p",
    "is for Megatron's inference engine": """
        inference_fuse_tp_communication inference_disable_triton_nvls_kernels inference_moe_nvfp4_recipe
        cache_mla_latents
    """,
    "needs modules that megarl's layers are not built from": """
        dsa_* gdn_*_fusion linear_cp_mode use_fused_mhc mhc_fused_backend residual_stream_* test_mode
        freeze_base_model_for_mtp moe_use_norm_before_up_proj use_te_activation_func
        use_grouped_gemm_for_shared_expert
    """,
    "needs a field that would switch routing replay off": """
        ep_overlap_early_attn_memory_release moe_paged_stash
    """,
    "takes a Python object, which a config cannot hold": """
        timers *init_method *_scale_func autocast_dtype *_states_dtype quant_recipe _cpu_offloading_context
    """,
}


@functools.cache
def _declarations() -> dict[str, dict[str, ast.AnnAssign]]:
    """Each config class's fields, parsed from Megatron's source, since importing it takes seconds."""
    package = importlib.metadata.distribution("megatron-core")
    modules = [ast.parse(Path(str(package.locate_file(source))).read_bytes()) for source in _SOURCES]
    classes = [node for module in modules for node in module.body if isinstance(node, ast.ClassDef)]
    return {
        each.name: {ast.unparse(node.target): node for node in each.body if isinstance(node, ast.AnnAssign)}
        for each in classes
    }


def _declared() -> dict[str, ast.AnnAssign]:
    return {name: node for fields in _declarations().values() for name, node in fields.items()}


@functools.cache
def field_types() -> dict[str, str]:
    """Each field's type annotation, as source text."""
    return {name: ast.unparse(node.annotation) for name, node in _declared().items()}


def field_default(name: str) -> Any:
    """A field's default, or None if that is not a plain constant."""
    value = _declared()[name].value
    if isinstance(value, ast.Call):  # dataclasses.field(default=...)
        value = next((keyword.value for keyword in value.keywords if keyword.arg == "default"), None)
    return value.value if isinstance(value, ast.Constant) else None


def is_changed(name: str, value: Any) -> bool:
    """Whether `value` differs from the field's default. Megatron reads None as false."""
    default = field_default(name)
    return value != default and not (value is False and default is None)


def is_latent_only(name: str) -> bool:
    """Whether only the config of a model with latent attention has this field."""
    return [owner for owner, fields in _declarations().items() if name in fields] == ["MLATransformerConfig"]


def refusal(name: str) -> str | None:
    """Why a field cannot be set at all, if it cannot."""
    return _reason(name, _REFUSED)


def _reason(name: str, table: dict[str, str]) -> str | None:
    matches = (why for why, patterns in table.items() if any(fnmatchcase(name, p) for p in patterns.split()))
    return next(matches, None)


def megatron_problems(section: dict[str, Any]) -> list[str]:
    """List the section's keys that are unknown, refused or of the wrong type."""
    problems = []
    for name, value in section.items():
        if name not in field_types():
            nearest = difflib.get_close_matches(name, field_types(), n=1)
            hint = f"; did you mean megatron.{nearest[0]}?" if nearest else ""
            problems.append(f"megatron.{name} is not a field of Megatron's TransformerConfig{hint}")
        elif why := refusal(name):
            problems.append(f"megatron.{name} cannot be set: it {why}")
        elif not _fits(value, field_types()[name]):
            problems.append(f"megatron.{name} must be {field_types()[name]}, not {value!r}")
        elif (why := _reason(name, _CRASHING)) and is_changed(name, value):
            problems.append(f"megatron.{name} cannot be set: it {why}")
    return problems


def _fits(value: Any, annotation: str) -> bool:
    """Whether a value has a field's type, where that is a simple one. Megatron checks the others itself.

    Unchecked, the string "false" would count as true.
    """
    plain = annotation.removeprefix("Optional[").removesuffix("]").removesuffix(" | None")
    if value is None:
        return plain not in _TYPES or plain != annotation
    return plain not in _TYPES or type(value) in _TYPES[plain]
