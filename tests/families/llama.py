from tests.support.family import Family, Sync

_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "low_freq_factor": 1.5,
    "high_freq_factor": 5.0,
}

FAMILY = Family(
    name="llama",
    tiny={"head_dim": 16, "tie_word_embeddings": True, "rope_parameters": _ROPE},
    quick=True,
    refused=(("hidden_act", "gelu"), ("attention_bias", True), ("partial_rotary_factor", 0.5)),
    syncs=(Sync({"tp": 2, "pp": 2}, {"tp": 2}),),
)
