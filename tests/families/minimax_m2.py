from tests.support.family import Recipe, SigmoidRouted, Sync

FAMILY = SigmoidRouted(
    name="minimax_m2",
    reply='hm</think>\n\n<minimax:tool_call>\n<invoke name="look_up">\n'
    '<parameter name="word">tide</parameter>\n</invoke>\n</minimax:tool_call>',
    tiny={
        "head_dim": 16,
        "rotary_dim": 8,
        "intermediate_size": 24,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    quick=True,
    routed=True,
    refused=(("scoring_func", "softmax"), ("qk_norm_type", "per_head")),
    syncs=(Sync({"tp": 2, "ep": 4}, {"tp": 2, "ep": 2}),),
    recipes={"minimax-m2": Recipe(229, {"rotary_dim": 64})},
)
