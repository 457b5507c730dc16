from tests.families.deepseek_v3 import MLPS
from tests.support.family import Recipe, SigmoidRouted, Sync

_AIR = {"vocab_size": 151552, "num_hidden_layers": 46, "head_dim": 128, "attention_bias": True}

FAMILY = SigmoidRouted(
    name="glm4_moe",
    tiny=MLPS | {"n_group": 1, "topk_group": 1, "head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    quick=True,
    routed=True,
    refused=(("norm_topk_prob", False),),
    syncs=(Sync({"tp": 2, "etp": 2}, {"tp": 2, "ep": 2}),),
    recipes={"glm-4.5-air": Recipe(106, _AIR)},
)
