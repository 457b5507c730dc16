from tests.families.deepseek_v3 import LATENT, MLPS
from tests.support.family import Recipe, SigmoidRouted, Sync

# transformers fixes the latent norms' epsilon at this, and SGLang and megarl take the config's.
TINY = MLPS | LATENT | {"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-6}

FAMILY = SigmoidRouted(
    name="glm4_moe_lite",
    reply="hm</think><tool_call>look_up<arg_key>word</arg_key><arg_value>tide</arg_value></tool_call>",
    tiny=TINY,
    routed=True,
    refused=(("mlp_layer_types", ["sparse", "dense", "sparse", "sparse"]), ("rope_interleave", False)),
    syncs=(Sync({"pp": 2, "ep": 2}, {"tp": 2}),),
    recipes={"glm-4.7-flash": Recipe(29.9, {})},
)
