"""The shipped configs, and the published shapes of the models that the GPU recipes name."""

from megarl.config.files import SHIPPED
from tests.support.models import FAMILIES, make_tokenizer

NAMES = sorted(path.stem for path in SHIPPED.glob("*.yaml"))

# For each recipe: the family, the billions of weights that its makers state, and its sizes.
SHAPES = {
    name: (family.name, recipe.billions, recipe.sizes)
    for family in FAMILIES.values()
    for name, recipe in family.recipes.items()
}


# The fake device has no stand-in for these recipes' kernels. docs/rehearsal.md names them.
TRACED = [name for name in SHAPES if not name.startswith(("qwen3.5", "nemotron", "glm-5", "deepseek-v4"))]


def write_shapes(name, folder):
    """A model folder with a config and a tokenizer, and no weights."""
    family, sizes = FAMILIES[SHAPES[name][0]], SHAPES[name][2]
    family.save_config(family.hf_config(family.config_json(sizes)), folder)
    make_tokenizer(101).save_pretrained(folder)
    return folder


def recipe_overrides(name, folder, moe_model):
    """All that the recipe needs in order to be planned here."""
    (folder / "train.jsonl").write_text(
        '{"prompt": "1+1=", "label": "2"}\n{"prompt": "2+2=", "label": "4"}\n'
    )
    model = write_shapes(name, folder / "model") if name in SHAPES else moe_model
    return [
        f"model.path={model}",
        f"data.train={folder}/train.jsonl",
        "data.eval=null",
    ]
