from tests.families.glm4_moe_lite import TINY
from tests.support.family import SigmoidRouted, Sync

# With many heads, no two keys have an equal score of zero, between which the choice would be arbitrary.
SPARSE = TINY | {"index_topk": 8, "index_head_dim": 128, "index_n_heads": 32}

FAMILY = SigmoidRouted(
    name="deepseek_v32",
    tiny=SPARSE,
    routed=True,
    refused=(("index_head_dim", 64), ("indexer_rope_interleave", True)),
    syncs=(Sync({"tp": 2, "ep": 2}, {"tp": 2}),),
)
