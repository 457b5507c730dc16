from tests.support.family import Family, Recipe, Sync

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 4.0,
    "truncate": False,
    "original_max_position_embeddings": 64,
}


class GptOss(Family):
    def randomize(self, name, tensor):
        super().randomize(name, tensor)
        if name.endswith("sinks"):
            tensor.normal_()

    def refused_layout(self, parallel):
        return "experts that have biases" if "etp" in parallel else None


FAMILY = GptOss(
    name="gpt_oss",
    reply="<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary "
    'to=functions.look_up <|constrain|>json<|message|>{"word": "tide"}',
    tiny={
        "head_dim": 16,
        "intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": 7,
        "swiglu_limit": 0.9,
        "rope_parameters": _YARN,
    },
    quick=True,
    routed=True,
    layouts=({"tp": 2, "cp": 2, "pp": 2, "ep": 2},),
    refused=(
        ("rope_parameters", None),
        ("attention_bias", False),
        ("swiglu_alpha", 1.0),
        ("layer_types", ["chunked_attention"] * 4),
    ),
    syncs=(Sync({"tp": 2, "ep": 4}, {"tp": 2}),),
    recipes={"gpt-oss-20b": Recipe(20.9, {"num_hidden_layers": 24, "num_local_experts": 32})},
)
