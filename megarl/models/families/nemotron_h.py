"""Nemotron-H: each layer is one block, of Mamba-2, attention without positions, an MLP or experts."""

from megarl.models.architecture import Architecture, ModelNames
from megarl.models.blocks.block import Block
from megarl.models.blocks.experts import ExpertNames
from megarl.models.blocks.mamba import Mamba
from megarl.models.blocks.squared_relu import SquaredReluExperts, SquaredReluMLP
from megarl.models.families import deepseek_v3
from megarl.models.hf_config import HFConfig
from megarl.models.serving import ReplyFormat, recurrent_serving

_SYMBOLS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "moe": "E",
    "mlp": "-",
}


def read(hf_config: HFConfig) -> Architecture:
    hf_config.require(attention_bias=False, mlp_bias=False, mamba_proj_bias=False, use_bias=False)
    hf_config.require(mlp_hidden_act="relu2", mamba_hidden_act="silu", use_conv_bias=True)
    hf_config.require(sliding_window=None, residual_in_fp32=False, moe_latent_size=None)
    pattern = _pattern(hf_config)
    blocks = {symbol: _block(hf_config, symbol) for symbol in set(pattern)}
    mamba = blocks["M"]
    assert isinstance(mamba, Mamba)
    served = {
        "hybrid_override_pattern": pattern,
        "num_hidden_layers": len(pattern),
        "mamba_n_groups": mamba.groups,
    }
    common = hf_config.common()
    common["norm_eps"] = hf_config.number("layer_norm_epsilon", 1e-5)
    return Architecture(
        **common,
        rope=None,
        layers=tuple((blocks[symbol],) for symbol in pattern),
        names=ModelNames(
            "backbone.", "backbone.embeddings.weight", "backbone.norm_f.weight", loaded_root="model."
        ),
        carried=("mtp.*",),
        serving=recurrent_serving((blocks[symbol] for symbol in pattern), config=served),
        replies=ReplyFormat("qwen3_coder"),
    )


def _pattern(hf_config: HFConfig) -> str:
    """A letter for each layer. The published files have that, and transformers 5 writes a list."""
    key = "layers_block_type" if "layers_block_type" in hf_config.values else "hybrid_override_pattern"
    given = hf_config.values.get(key)
    pattern = (
        "".join(_SYMBOLS.get(str(kind), "?") for kind in given) if isinstance(given, list) else str(given)
    )
    if not {"M", "*"} <= set(pattern) <= set(_SYMBOLS.values()) or len(pattern) > 1024:
        hf_config.refuse(
            key, "it needs Mamba and attention, may have MLPs and experts, and at most 1024 layers"
        )
    hf_config.require(hybrid_override_pattern=pattern, num_hidden_layers=len(pattern))
    return pattern


def _block(hf_config: HFConfig, symbol: str) -> Block:
    if symbol == "*":
        return hf_config.attention(head_dim=128, name="mixer", norm_name="norm")
    if symbol == "-":
        return SquaredReluMLP(hf_config.size("intermediate_size"))
    if symbol == "E":
        hf_config.require(norm_topk_prob=True, n_shared_experts=1)
        experts = deepseek_v3.routed(
            hf_config.with_defaults(n_group=1, topk_group=1, routed_scaling_factor=1.0),
            shared_width=hf_config.size("moe_shared_expert_intermediate_size"),
            names=ExpertNames("mixer", matrices=("up_proj", "down_proj"), norm="norm"),
        )
        return SquaredReluExperts(**vars(experts))
    mamba = Mamba(
        heads=hf_config.size("mamba_num_heads"),
        head_dim=hf_config.size("mamba_head_dim"),
        groups=hf_config.size("mamba_n_groups", "n_groups", default=8),
        state_dim=hf_config.size("ssm_state_size", default=128),
        convolution=hf_config.size("mamba_d_conv", "conv_kernel", default=4, least=2),
    )
    hf_config.require(n_groups=mamba.groups, conv_kernel=mamba.convolution)
    if mamba.heads % mamba.groups:
        hf_config.refuse("n_groups", "it must divide mamba_num_heads")
    return mamba
