from tests.support.family import Recipe, SigmoidRouted, Sync

_PUBLISHED = {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "hidden_size": 2688,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 262144,
}


class Nemotron(SigmoidRouted):
    def values(self, **overrides):
        """A layer is one block, so there are two more of them."""
        values = super().values(**overrides)
        values["hybrid_override_pattern"] = "M*E-MEM*"[: values["num_hidden_layers"] + 2]
        values["num_hidden_layers"] = len(values["hybrid_override_pattern"])
        return values

    def randomize(self, name, tensor):
        super().randomize(name, tensor)
        if name.endswith("A_log"):
            tensor.uniform_(-4, 0)  # a slow decay, so that the state matters
        elif name.endswith((".D", "conv1d.weight")):
            tensor.normal_(0, 0.5)


FAMILY = Nemotron(
    name="nemotron_h",
    reply="hm</think>\n\n<tool_call>\n<function=look_up>\n"
    "<parameter=word>\ntide\n</parameter>\n</function>\n</tool_call>",
    tiny={
        "head_dim": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 12,
        "n_groups": 4,
        "ssm_state_size": 16,
        "chunk_size": 16,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "moe_shared_expert_intermediate_size": 40,
        "routed_scaling_factor": 2.5,
        "layer_norm_epsilon": 1e-3,
        "pad_token_id": None,
    },
    quick=True,
    routed=True,
    refused=(("moe_latent_size", 16), ("mlp_hidden_act", "silu"), ("n_groups", 3)),
    syncs=(Sync({"tp": 2, "ep": 2}, {"tp": 2, "ep": 2}),),
    recipes={"nemotron-3-nano": Recipe(31.6, _PUBLISHED)},
)
