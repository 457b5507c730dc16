"""Qwen3.5: Qwen3-Next's decoder with dense MLPs, inside a vision model. It trains as a text model."""

from dataclasses import replace

from megarl.models.architecture import Architecture, ModelNames
from megarl.models.blocks.block import Block
from megarl.models.families.qwen3_next import hybrid
from megarl.models.hf_config import HFConfig
from megarl.models.serving import ReplyFormat

_ROOT = "model.language_model."


def read(hf_config: HFConfig) -> Architecture:
    text = text_config(hf_config)
    return wrapped(text, text.dense_mlp())


def text_config(hf_config: HFConfig) -> HFConfig:
    """The decoder's settings, with those that the vision model around it decides."""
    if not isinstance(hf_config.values.get("text_config"), dict):
        hf_config.refuse("text_config", "it must be a mapping")
    values, tied = dict(hf_config.values["text_config"]), hf_config.flag("tie_word_embeddings")
    if values.get("tie_word_embeddings") and not tied:
        hf_config.refuse("tie_word_embeddings", "it must be true, as it is in text_config")
    # Multimodal RoPE divides the frequencies among three positions, and for text all three are equal.
    for key in ("rope_parameters", "rope_scaling"):
        if isinstance(rope := values.get(key), dict):
            values[key] = {name: rope[name] for name in rope.keys() - {"mrope_section", "mrope_interleaved"}}
    return HFConfig(values | {"model_type": hf_config.values["model_type"], "tie_word_embeddings": tied})


def wrapped(text: HFConfig, mlp: Block) -> Architecture:
    """The decoder under its names in the vision model. Servers are built without the vision tower."""
    decoder = hybrid(text, mlp, by_head=False)
    served = {"language_model_only": True, "text_config": decoder.serving.config}
    return replace(
        decoder,
        names=ModelNames(_ROOT, f"{_ROOT}embed_tokens.weight", f"{_ROOT}norm.weight"),
        carried=(*decoder.carried, "model.visual.*"),
        serving=replace(decoder.serving, config=served),
        replies=ReplyFormat("qwen3_coder"),
    )
