from tests.support.family import Family, Recipe, Sync

_PUBLISHED = {
    "vocab_size": 151936,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
}
_SMALL = {
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "moe_intermediate_size": 768,
}
_LARGE = {
    "hidden_size": 4096,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "moe_intermediate_size": 1536,
}

FAMILY = Family(
    name="qwen3_moe",
    tiny={
        "head_dim": 16,
        "moe_intermediate_size": 24,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
    },
    quick=True,
    routed=True,
    refused=(("mlp_only_layers", [0]), ("num_experts_per_tok", 9)),
    syncs=(
        Sync({"tp": 2, "ep": 2}, {"tp": 2, "ep": 2}, {"tie_word_embeddings": True}, quick=True),
        Sync({"ep": 4}, {"tp": 4}),
    ),
    recipes={
        "qwen3-30b-a3b": Recipe(30.5, _PUBLISHED | _SMALL),
        "qwen3-30b-a3b-one-node": Recipe(30.5, _PUBLISHED | _SMALL),
        "qwen3-30b-a3b-lora": Recipe(30.5, _PUBLISHED | _SMALL),
        "qwen3-235b-a22b": Recipe(235, _PUBLISHED | _LARGE),
    },
)
