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
        moe_router_score_function moe_router_pre_softmax moe_router_*bias*
    """,
    "is derived from the parallel section": """
        *_model_parallel_size *context_parallel* sequence_parallel expert_tensor_parallel_size *_shards
        *gtp_* *_cp_layout num_layers_in_* pipeline_model_parallel_layout account_for_*
        microbatch_group_size_per_vp_stage variable_seq_lengths
    """,
    "is derived from the model and learner sections": """
        params_dtype pipeline_dtype bf16 fp16 transformer_impl moe_token_dispatcher_type moe_grouped_gemm
        moe_router_dtype perform_initialization init_model_with_meta_device fp?_param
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


@functools.cache
def field_types() -> dict[str, str]:
    """Each field's annotation. They are read from Megatron's source, which takes seconds to import."""
    package = importlib.metadata.distribution("megatron-core")
    modules = [ast.parse(Path(str(package.locate_file(source))).read_bytes()) for source in _SOURCES]
    classes = [node for module in modules for node in module.body if isinstance(node, ast.ClassDef)]
    fields = [node for each in classes for node in each.body if isinstance(node, ast.AnnAssign)]
    return {ast.unparse(field.target): ast.unparse(field.annotation) for field in fields}


def refusal(name: str) -> str | None:
    matches = (
        why for why, patterns in _REFUSED.items() if any(fnmatchcase(name, p) for p in patterns.split())
    )
    return next(matches, None)


def megatron_problems(section: dict[str, Any]) -> list[str]:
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
    return problems


def _fits(value: Any, annotation: str) -> bool:
    """Megatron would take the string "false" for true. It checks the less simple types itself."""
    plain = annotation.removeprefix("Optional[").removesuffix("]").removesuffix(" | None")
    if value is None:
        return plain not in _TYPES or plain != annotation
    return plain not in _TYPES or type(value) in _TYPES[plain]
