from tests.support.family import Family, Sync


class Granite(Family):
    def router_outputs(self, outputs):
        return outputs[::-1]


FAMILY = Granite(
    name="granitemoe",
    tiny={
        "tie_word_embeddings": True,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "attention_multiplier": 0.25,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    quick=True,
    routed=True,
    refused=(("head_dim", 16),),
    syncs=(Sync({"pp": 2, "etp": 2}, {"tp": 2}),),
)
