from tests.families.deepseek_v32 import SPARSE
from tests.support.family import Recipe, SigmoidRouted, Sync


class Reusing(SigmoidRouted):
    def refused_layout(self, parallel):
        return "reuses an earlier layer's choice of keys" if "vpp" in parallel else None


FAMILY = Reusing(
    name="glm_moe_dsa",
    reply="hm</think><tool_call>look_up<arg_key>word</arg_key><arg_value>tide</arg_value></tool_call>",
    tiny=SPARSE | {"index_topk_freq": 2, "index_skip_topk_offset": 1},  # layers 1 and 3 have no indexer
    quick=True,
    routed=True,
    variants=({"index_topk_freq": 3, "index_skip_topk_offset": 2},),
    refused=(("indexer_rope_interleave", False), ("indexer_types", ["full"] * 4)),
    syncs=(Sync({"pp": 2, "ep": 2}, {"tp": 2}),),
    recipes={"glm-5": Recipe(744, {})},
)
