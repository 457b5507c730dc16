"""Qwen3.5-MoE: Qwen3.5 with Qwen3-Next's experts, which are published in two tensors for each layer."""

from megarl.models.architecture import Architecture
from megarl.models.blocks.experts import ExpertNames
from megarl.models.families import qwen3_5, qwen3_next
from megarl.models.hf_config import HFConfig


def read(hf_config: HFConfig) -> Architecture:
    text = qwen3_5.text_config(hf_config)
    text.require(norm_topk_prob=True)  # SGLang obeys it, and transformers does not
    names = ExpertNames(matrices=("experts.gate_up_proj", "experts.down_proj"))
    return qwen3_5.wrapped(text, qwen3_next.experts(text, names=names))
