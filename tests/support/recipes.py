"""The shipped configs, and the published shapes of the models that the GPU recipes name."""

from transformers import AutoConfig

from megarl.config.files import SHIPPED
from tests.support.models import make_tokenizer

NAMES = sorted(path.stem for path in SHIPPED.glob("*.yaml"))

_QWEN = {
    "vocab_size": 151936,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
}
# For each recipe: the family, the billions of weights that its makers state, and its sizes.
SHAPES = {
    "qwen3-30b-a3b": (
        "qwen3_moe",
        30.5,
        _QWEN
        | {
            "hidden_size": 2048,
            "num_hidden_layers": 48,
            "num_attention_heads": 32,
            "moe_intermediate_size": 768,
        },
    ),
    "qwen3-235b-a22b": (
        "qwen3_moe",
        235,
        _QWEN
        | {
            "hidden_size": 4096,
            "num_hidden_layers": 94,
            "num_attention_heads": 64,
            "moe_intermediate_size": 1536,
        },
    ),
    "glm-4.5-air": (
        "glm4_moe",
        106,
        {"vocab_size": 151552, "num_hidden_layers": 46, "head_dim": 128, "attention_bias": True},
    ),
    "deepseek-v3": ("deepseek_v3", 671, {"max_position_embeddings": 163840}),
}


def write_shapes(name, folder):
    """A model folder with a config and a tokenizer, and no weights."""
    family, _, sizes = SHAPES[name]
    AutoConfig.for_model(family, **sizes).save_pretrained(folder)
    make_tokenizer(101).save_pretrained(folder)
    return folder


def recipe_overrides(name, folder, moe_model):
    """All that the recipe needs in order to be planned here."""
    (folder / "train.jsonl").write_text(
        '{"prompt": "1+1=", "label": "2"}\n{"prompt": "2+2=", "label": "4"}\n'
    )
    model = write_shapes(name, folder / "model") if name in SHAPES else moe_model
    # The small model has fewer layers, and no chat template.
    small = ["learner.freeze=[model.embed_tokens.*,model.layers.0.*]", "data.system_prompt=null"]
    return [
        f"model.path={model}",
        f"data.train={folder}/train.jsonl",
        "data.eval=null",
        *small * (name == "granite"),
    ]
