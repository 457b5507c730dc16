"""Qwen3-Next: gated delta nets, gated attention in every few layers, and a gated shared expert."""

from dataclasses import replace
from typing import Any

from megarl.models.architecture import Architecture
from megarl.models.blocks.block import Block
from megarl.models.blocks.delta_net import DeltaNet
from megarl.models.blocks.gated_attention import GatedAttention
from megarl.models.blocks.gated_experts import GatedExperts
from megarl.models.hf_config import HFConfig
from megarl.models.serving import ReplyFormat, recurrent_serving


def read(hf_config: HFConfig) -> Architecture:
    normalize = "norm_topk_prob" not in hf_config.values or hf_config.flag("norm_topk_prob")
    architecture = hybrid(hf_config, experts(hf_config, normalize=normalize), by_head=True)
    return replace(architecture, replies=ReplyFormat("hermes"))


def hybrid(hf_config: HFConfig, mlp: Block, *, by_head: bool) -> Architecture:
    """The decoder that Qwen3-Next and Qwen3.5 share."""
    hf_config.require(attention_bias=False, attn_output_gate=True, is_causal=True, use_sliding_window=False)
    if hf_config.values.get("output_gate_type", "silu") not in ("silu", "swish"):
        hf_config.refuse("output_gate_type", "transformers gates a delta net's output by SiLU")
    attention = GatedAttention(**vars(hf_config.attention(head_dim=256, qk_norm=True)))
    rope = hf_config.rope(attention.head_dim, share=0.25)
    delta_net, interval = _delta_net(hf_config, by_head), _interval(hf_config)
    mixers: list[Block] = [
        delta_net if n % interval else attention for n in range(1, hf_config.size("num_hidden_layers") + 1)
    ]
    # SGLang reads these at the top level alone, and transformers 5 does not write them there.
    restated = {
        "full_attention_interval": interval,
        "rope_theta": rope.base,
        "partial_rotary_factor": rope.dims / attention.head_dim,
    }
    return Architecture(
        **hf_config.common(),
        rope=rope,
        layers=hf_config.layers(mixers, mlp),
        zero_centred_norms=True,
        carried=("mtp.*",),
        serving=recurrent_serving(mixers, config=restated),
    )


def experts(hf_config: HFConfig, **options: Any) -> GatedExperts:
    """Read the MoE block. `options` are further fields of `Experts`."""
    hf_config.require(mlp_only_layers=[], decoder_sparse_step=1)  # SGLang gives every layer a router
    width, shared = hf_config.size("moe_intermediate_size"), hf_config.size("shared_expert_intermediate_size")
    return GatedExperts(**vars(hf_config.experts(width=width, shared_width=shared, **options)))


def _delta_net(hf_config: HFConfig, by_head: bool) -> DeltaNet:
    block = DeltaNet(
        key_heads=hf_config.size("linear_num_key_heads", default=16),
        value_heads=hf_config.size("linear_num_value_heads", default=32),
        key_dim=hf_config.size("linear_key_head_dim", default=128),
        value_dim=hf_config.size("linear_value_head_dim", default=128),
        convolution=hf_config.size("linear_conv_kernel_dim", default=4, least=2),
        by_head=by_head,
    )
    if block.value_heads % block.key_heads:
        hf_config.refuse("linear_num_value_heads", "it must be a multiple of linear_num_key_heads")
    return block


def _interval(hf_config: HFConfig) -> int:
    """Every so many layers, the last has attention. transformers reads the list, and SGLang the number."""
    count, kinds = hf_config.size("num_hidden_layers"), hf_config.values.get("layer_types")
    listed = kinds.index("full_attention") + 1 if isinstance(kinds, list) and "full_attention" in kinds else 4
    interval = hf_config.size("full_attention_interval", default=listed)
    expected = ["linear_attention" if n % interval else "full_attention" for n in range(1, count + 1)]
    if kinds not in (None, expected):
        hf_config.refuse("layer_types", f"SGLang gives full attention to the last of every {interval} layers")
    if not 1 < interval <= count:
        hf_config.refuse("full_attention_interval", "the model needs layers of both kinds")
    return interval
