"""DeepSeek-V3.2: DeepSeek-V3, whose attention sees only the keys that an indexer chooses."""

from collections.abc import Callable
from dataclasses import replace

from megarl.models.architecture import Architecture
from megarl.models.blocks.sparse_attention import SparseAttention
from megarl.models.families import deepseek_v3
from megarl.models.hf_config import HFConfig
from megarl.models.serving import ReplyFormat


def read(hf_config: HFConfig) -> Architecture:
    hf_config.require(indexer_rope_interleave=False, index_topk_freq=1)
    return replace(sparse(hf_config, 64, interleaved=False), replies=ReplyFormat("deepseekv32"))


def sparse(
    hf_config: HFConfig, heads: int, *, interleaved: bool, reuses: Callable[[int], bool] = lambda _: False
) -> Architecture:
    """The decoder that GLM-5 shares. `heads` is the default for the indexer's; `reuses` takes a layer."""
    count = hf_config.size("num_hidden_layers")
    if hf_config.values.get("layer_types") != ["deepseek_sparse_attention"] * count:  # as 5.17 saved it
        hf_config.require(layer_types=["indexed_attention"] * count)
    hf_config.require(mlp_bias=False, index_topk_pattern=None)
    hf_config.require(index_head_dim=128)  # SGLang's cache has no other
    hf_config.size("q_lora_rank")  # the indexer's queries come from that latent
    dense = deepseek_v3.read(HFConfig(hf_config.values | {"layer_types": None}))
    attention = SparseAttention(
        **vars(dense.layers[0][0]),
        index_heads=hf_config.size("index_n_heads", default=heads),
        index_dim=128,
        top_keys=hf_config.size("index_topk", default=2048),
        index_interleaved=interleaved,
    )
    layers = tuple((replace(attention, reuses=reuses(n)), mlp) for n, (_, mlp) in enumerate(dense.layers))
    served = dense.serving.config | {"indexer_rope_interleave": interleaved}
    return replace(dense, layers=layers, serving=replace(dense.serving, config=served))
