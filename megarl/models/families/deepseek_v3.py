"""DeepSeek-V3: latent attention, dense first layers, a shared expert and a biased group router."""

from typing import Any

from megarl.models.architecture import Architecture
from megarl.models.blocks.block import Block
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.latent_attention import LatentAttention
from megarl.models.hf_config import HFConfig
from megarl.models.rope import Llama3Scaling, YarnScaling
from megarl.models.serving import Serving

# SGLang reads these from config.json, but transformers leaves them out as implied.
IMPLIED = {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}


def read(hf_config: HFConfig) -> Architecture:
    hf_config.require(attention_bias=False, rope_interleave=True)
    attention = LatentAttention(
        heads=hf_config.size("num_attention_heads"),
        q_rank=hf_config.size("q_lora_rank") if "q_lora_rank" in hf_config.values else None,
        kv_rank=hf_config.size("kv_lora_rank"),
        plain_dim=hf_config.size("qk_nope_head_dim"),
        rotary_dim=hf_config.size("qk_rope_head_dim"),
        value_dim=hf_config.size("v_head_dim"),
    )
    hf_config.require(num_key_value_heads=attention.heads)
    rope = hf_config.rope(attention.rotary_dim)
    if isinstance(rope.scaling, Llama3Scaling) or (
        isinstance(rope.scaling, YarnScaling) and not rope.scaling.truncate
    ):
        hf_config.refuse("rope_scaling", "latent attention takes default RoPE, or yarn that truncates")
    return Architecture(
        **hf_config.common(),
        rope=rope,
        layers=hf_config.layers(attention, mlps(hf_config)),
        mtp_layers=mtp_layers(hf_config),
        serving=Serving(
            config=IMPLIED | {"first_k_dense_replace": hf_config.values["first_k_dense_replace"]}
        ),
    )


def mlps(hf_config: HFConfig) -> list[Block]:
    """Each layer's MLP: dense in the first few, and then routed."""
    hf_config.require(**IMPLIED, norm_topk_prob=True)
    experts = routed(
        hf_config, shared_width=hf_config.size("moe_intermediate_size") * hf_config.size("n_shared_experts")
    )
    dense, layers = hf_config.size("first_k_dense_replace", least=0), hf_config.size("num_hidden_layers")
    # Where a family has this list, transformers reads it, and SGLang the number.
    hf_config.require(mlp_layer_types=["dense" if number < dense else "sparse" for number in range(layers)])
    mlp = hf_config.dense_mlp()
    return [mlp if number < dense else experts for number in range(layers)]


def routed(hf_config: HFConfig, **options: Any) -> Experts:
    """Read the experts and their router. `options` are further fields of `Experts`."""
    experts = hf_config.experts(
        width=hf_config.size("moe_intermediate_size"),
        score="sigmoid",
        scale=hf_config.number("routed_scaling_factor"),
        biased=True,
        groups=hf_config.size("n_group"),
        top_groups=hf_config.size("topk_group"),
        **options,
    )
    if experts.count % experts.groups or experts.top_groups > experts.groups:
        hf_config.refuse("n_group", "it must divide n_routed_experts, and be at least topk_group")
    # DeepSeek scores a group by its best 2 experts, and Megatron by its best top_k // top_groups.
    if experts.top_groups < experts.groups and experts.top_k // experts.top_groups != 2:
        hf_config.refuse("topk_group", "num_experts_per_tok // topk_group must be 2")
    return experts


def mtp_layers(hf_config: HFConfig) -> int:
    return hf_config.size("num_nextn_predict_layers", "num_mtp_layers", default=1, least=0)
