from tests.support.family import Family, Sync

HYBRID = {
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
    "layer_types": ["linear_attention", "full_attention"] * 2,
}
ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25}
EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}


class Hybrid(Family):
    def randomize(self, name, tensor):
        super().randomize(name, tensor)
        if "norm" in name and name.endswith("weight") and "linear_attn" not in name:
            tensor.sub_(1)  # it multiplies by 1 + its weight
        elif name.endswith("A_log"):
            tensor.uniform_(-4, 0)  # a slow decay, so that the state matters
        elif "conv1d" in name:
            tensor.normal_(0, 0.5)


FAMILY = Hybrid(
    name="qwen3_next",
    tolerance=3e-5,
    reply='<think>hm</think><tool_call>\n{"name": "look_up", "arguments": {"word": "tide"}}\n</tool_call>',
    tiny=HYBRID | EXPERTS | {"rope_parameters": ROPE},
    routed=True,
    layouts=({"tp": 4},),
    refused=(
        ("mlp_only_layers", [0]),
        ("layer_types", ["full_attention", "linear_attention"] * 2),
        ("linear_num_value_heads", 6),
    ),
    syncs=(Sync({"tp": 4, "ep": 2}, {"tp": 2, "ep": 2}),),
)
