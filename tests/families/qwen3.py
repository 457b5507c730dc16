from tests.support.family import Family, Sync

FAMILY = Family(
    name="qwen3",
    tiny={"head_dim": 16},
    refused=(("layer_types", ["sliding_attention"] * 4),),
    syncs=(Sync({"tp": 2, "pp": 2, "vpp": 2}, {"tp": 1}, {"tie_word_embeddings": True}),),
)
