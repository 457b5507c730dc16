from tests.support.family import Family, Sync

FAMILY = Family(
    name="mixtral",
    tiny={"num_local_experts": 8, "num_experts_per_tok": 2},
    routed=True,
    refused=(
        ("rope_scaling", {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}),
        ("sliding_window", 4096),
        ("num_experts_per_tok", 1),
    ),
    syncs=(Sync({"ep": 2}, {"tp": 2}),),
)
