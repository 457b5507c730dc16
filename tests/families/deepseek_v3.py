from tests.support.family import Recipe, SigmoidRouted, Sync

MLPS = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 2.5,
}
LATENT = {
    "num_key_value_heads": 8,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 0.8,
}
# Or rounding to bfloat16 would change the choice of experts, and the logprobs with it.
_ALL_EXPERTS = {"num_experts_per_tok": 8, "n_group": 1}

FAMILY = SigmoidRouted(
    name="deepseek_v3",
    tiny=MLPS | LATENT | {"n_group": 2, "topk_group": 1, "rope_parameters": _YARN},
    quick=True,
    routed=True,
    refused=(("scoring_func", "softmax"), ("n_group", 3), ("rope_interleave", False)),
    syncs=(
        Sync({"pp": 2, "ep": 2}, {"tp": 2}, quick=True),
        Sync({"tp": 2, "ep": 4}, {"tp": 2, "ep": 2}, _ALL_EXPERTS, "bfloat16"),
    ),
    recipes={"deepseek-v3": Recipe(671, {"max_position_embeddings": 163840})},
)
