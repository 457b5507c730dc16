"""Kimi K2: DeepSeek-V3 under another name, with more experts and fewer heads."""

from dataclasses import replace

from megarl.models.architecture import Architecture
from megarl.models.families import deepseek_v3
from megarl.models.hf_config import HFConfig
from megarl.models.serving import ReplyFormat


def read(hf_config: HFConfig) -> Architecture:
    return replace(deepseek_v3.read(hf_config), replies=ReplyFormat("kimi_k2"))
