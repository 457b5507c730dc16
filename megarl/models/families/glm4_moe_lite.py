"""GLM-4.7-Flash: DeepSeek-V3's blocks, with one dense layer and other defaults."""

from dataclasses import replace

from megarl.models.architecture import Architecture
from megarl.models.families import deepseek_v3
from megarl.models.hf_config import HFConfig
from megarl.models.serving import ReplyFormat


def read(hf_config: HFConfig) -> Architecture:
    if "mlp_layer_types" not in hf_config.values:  # transformers then ignores first_k_dense_replace
        hf_config.require(first_k_dense_replace=1)
    hf_config = hf_config.with_defaults(rms_norm_eps=1e-5, first_k_dense_replace=1)
    return replace(deepseek_v3.read(hf_config), replies=ReplyFormat("glm47"))
