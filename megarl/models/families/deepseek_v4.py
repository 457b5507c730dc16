"""DeepSeek-V4: compressed attention and experts within hyper-connections, under DeepSeek's own names."""

from dataclasses import replace

from megarl.models.architecture import Architecture, ModelNames
from megarl.models.blocks.compressed_attention import CompressedAttention
from megarl.models.blocks.experts import ExpertNames
from megarl.models.blocks.limited_experts import LimitedExperts
from megarl.models.blocks.streams import Streams
from megarl.models.hf_config import HFConfig
from megarl.models.rope import Rope, YarnScaling
from megarl.models.serving import ReplyFormat, Serving

_NAMES = ModelNames(
    "",
    "embed.weight",
    "norm.weight",
    "head.weight",
    served=(("attn_norm", "input_layernorm"), ("ffn_norm", "post_attention_layernorm"), (".ffn.", ".mlp.")),
)
_EXPERTS = ExpertNames("ffn", matrices=("w1", "w3", "w2"), norm="ffn_norm", bias="gate.bias")
_CPU_FLAGS = ("--dsa-topk-backend", "torch", "--swa-full-tokens-ratio", "0.5", "--max-running-requests", "16")


def read(hf_config: HFConfig) -> Architecture:
    hf_config.require(
        num_key_value_heads=1, n_shared_experts=1, norm_topk_prob=True, tie_word_embeddings=False
    )
    hf_config.require(scoring_func="sqrtsoftplus", hc_eps=1e-6, attention_bias=False, mlp_bias=False)
    hf_config.require(
        head_dim=512, qk_rope_head_dim=64, index_head_dim=128, sliding_window=128
    )  # as SGLang's cache
    count, ratios = hf_config.size("num_hidden_layers"), hf_config.values.get("compress_ratios")
    if not isinstance(ratios, list) or len(ratios) < count or any(r not in (0, 4, 128) for r in ratios):
        why = "SGLang needs the published config.json, with 0, 4 or 128 for each layer"
        hf_config.refuse("compress_ratios", why)
    if (top_keys := hf_config.size("index_topk", default=512)) not in (512, 1024):
        hf_config.refuse("index_topk", "SGLang has only 512 and 1024")
    pooled = HFConfig(hf_config.values | {"rope_theta": hf_config.number("compress_rope_theta", 160000.0)})
    if not isinstance((pooled_rope := pooled.rope(64)).scaling, YarnScaling):
        hf_config.refuse("rope_scaling", "Megatron turns pooled keys by YaRN alone")
    streams = Streams(hf_config.size("hc_mult", default=4), hf_config.size("hc_sinkhorn_iters", default=20))
    attention = CompressedAttention(
        heads=hf_config.size("num_attention_heads"),
        head_dim=512,
        q_rank=hf_config.size("q_lora_rank"),
        output_groups=hf_config.size("o_groups", default=8),
        output_rank=hf_config.size("o_lora_rank", default=1024),
        window=128,
        ratio=0,
        index_heads=hf_config.size("index_n_heads", default=64),
        index_dim=128,
        top_keys=top_keys,
        rope=Rope(hf_config.number("rope_theta", 1e4), 64),
        pooled_rope=pooled_rope,
        streams=streams,
    )
    width, scale = hf_config.size("moe_intermediate_size"), hf_config.number("routed_scaling_factor", 1.5)
    routed = hf_config.experts(
        width=width, shared_width=width, score="sqrtsoftplus", scale=scale, biased=True, names=_EXPERTS
    )
    experts = LimitedExperts(
        **vars(routed), limit=hf_config.number("swiglu_limit", 10.0), table=0, streams=streams
    )
    hashed, by_table = (
        hf_config.size("num_hash_layers", least=0),
        replace(experts, table=hf_config.size("vocab_size")),
    )
    return Architecture(
        **hf_config.common(),
        rope=None,  # each block has its own
        layers=tuple(
            (replace(attention, ratio=ratios[n]), by_table if n < hashed else experts) for n in range(count)
        ),
        streams=streams,
        names=_NAMES,
        carried=("mtp.*",),
        serving=Serving(cpu_flags=_CPU_FLAGS),
        replies=ReplyFormat("deepseekv4"),
    )
