import json

import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText

from tests.families.qwen3_next import HYBRID, ROPE, Hybrid
from tests.support.family import Sync

TEXT = HYBRID | {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "num_position_embeddings": 4,
}
# Beyond the vocabulary, so that no sampled token stands for an image.
_MARKS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")


class Wrapped(Hybrid):
    """As published: the text model inside a vision model, with a layer for multi-token prediction."""

    def config_json(self, sizes):
        vision = _VISION | {"out_hidden_size": sizes.get("hidden_size", 2048)}
        outer = {"tie_word_embeddings": sizes.get("tie_word_embeddings", False), "vision_config": vision}
        marks = {name: 1_000_000 + number for number, name in enumerate(_MARKS)}
        return {"model_type": self.name, "text_config": sizes} | outer | marks

    def build(self, config):
        return AutoModelForImageTextToText.from_config(config)

    def load(self, folder):
        return AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )

    def save(self, model, folder):
        folder.mkdir(parents=True, exist_ok=True)
        tensors = model.state_dict() | {"mtp.norm.weight": torch.arange(5.0, dtype=model.dtype)}
        if model.config.tie_word_embeddings:
            del tensors["lm_head.weight"]
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    def save_config(self, config, folder):
        config.architectures = [type(config).__name__.replace("Config", "ForConditionalGeneration")]
        config.save_pretrained(folder)
        processor = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen3VLProcessor"}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))


FAMILY = Wrapped(
    name="qwen3_5",
    tolerance=3e-5,
    reply="hm</think>\n\n<tool_call>\n<function=look_up>\n"
    "<parameter=word>\ntide\n</parameter>\n</function>\n</tool_call>",
    tiny=TEXT,
    carried=("model.visual.", "mtp."),
    variants=({"tie_word_embeddings": True},),
    syncs=(Sync({"tp": 2, "pp": 2}, {"tp": 2}, {"tie_word_embeddings": True}),),
)
