from tests.families.qwen3_5 import TEXT, Wrapped
from tests.families.qwen3_next import EXPERTS
from tests.support.family import Recipe, Sync

_PUBLISHED = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "max_position_embeddings": 262144,
}

FAMILY = Wrapped(
    name="qwen3_5_moe",
    tolerance=3e-5,
    tiny=TEXT | EXPERTS,
    quick=True,
    routed=True,
    carried=("model.visual.", "mtp."),
    layouts=({"tp": 4, "ep": 4},),  # more ranks than key-value heads
    refused=(("norm_topk_prob", False), ("attn_output_gate", False)),
    syncs=(Sync({"tp": 4, "ep": 4}, {"tp": 2, "ep": 2}),),
    recipes={"qwen3.5-35b-a3b": Recipe(34.7, _PUBLISHED)},
)
