"""MiniMax-M2: one norm across all query heads and one across all key heads, and a biased sigmoid router."""

from megarl.models.architecture import Architecture
from megarl.models.blocks.experts import ExpertNames
from megarl.models.blocks.wide_norm_attention import WideNormAttention
from megarl.models.hf_config import HFConfig
from megarl.models.serving import ReplyFormat, Serving

_NAMES = ExpertNames("block_sparse_moe", matrices=("w1", "w3", "w2"), bias="e_score_correction_bias")
# SGLang reads these from config.json, but transformers leaves them out as implied.
_IMPLIED = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
}


def read(hf_config: HFConfig) -> Architecture:
    hf_config.require(**_IMPLIED, router_jitter_noise=0.0, sliding_window=None, shared_intermediate_size=0)
    attention = WideNormAttention(**vars(hf_config.attention(head_dim=128, qk_norm=True)))
    rotated = hf_config.size("rotary_dim", default=attention.head_dim)
    rope = hf_config.rope(attention.head_dim, base=5e6, share=rotated / attention.head_dim)
    hf_config.require(rotary_dim=rope.dims)
    experts = hf_config.experts(
        width=hf_config.size("intermediate_size"), score="sigmoid", biased=True, names=_NAMES
    )
    return Architecture(
        **hf_config.common(),
        rope=rope,
        layers=hf_config.layers(attention, experts),
        mtp_layers=hf_config.size("num_mtp_modules", default=0, least=0),
        serving=Serving(config=_IMPLIED | {"rotary_dim": rope.dims}),
        replies=ReplyFormat("minimax-m2"),
    )
