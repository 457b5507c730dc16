"""Llama 2 and 3, and the many models of their shape, such as SmolLM2."""

from megarl.models.architecture import Architecture
from megarl.models.hf_config import HFConfig
from megarl.models.serving import Serving

_SERVING = Serving(requires={"quantization": (None, "SGLang's loader for it skips the scales of FP8 blocks")})


def read(hf_config: HFConfig) -> Architecture:
    hf_config.require(attention_bias=False, mlp_bias=False)
    attention = hf_config.attention()
    return Architecture(
        **hf_config.common(),
        rope=hf_config.rope(attention.head_dim),
        layers=hf_config.layers(attention, hf_config.dense_mlp()),
        serving=_SERVING,
    )
