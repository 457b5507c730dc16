"""The files that go with a model's weights: its config, tokenizer and chat template."""

import json
from pathlib import Path

from megarl.storage.atomic import write_atomically

CONFIG = "config.json"
_DTYPE_KEYS = {"dtype", "torch_dtype"}
ASSET_PATTERNS = (
    *("generation_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "*.model", "*.tiktoken", "tokenization*.py"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
    "*processor_config.json",  # SGLang cannot serve a model that has a vision tower without them
)


def copy_assets(source: Path, dest: Path, *, dtype: str | None = None) -> None:
    """Copy all of a model's files but its weights.

    `config.json` is edited to describe the weights that will join it: unquantised and, if that is given, of
    `dtype`.
    """
    for file in asset_files(source):
        (target := dest / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, file.read_bytes())
    text = (source / CONFIG).read_bytes()
    original = json.loads(text)
    # auto_map names Python files that are not copied; transformers has all our families built in.
    dropped = ("quantization_config", "expert_dtype", "auto_map")
    config = {key: value for key, value in original.items() if key not in dropped}
    if dtype:
        config |= dict.fromkeys(sorted(config.keys() & _DTYPE_KEYS) or ["dtype"], dtype)
        if isinstance(text_config := config.get("text_config"), dict):
            config["text_config"] = text_config | dict.fromkeys(text_config.keys() & _DTYPE_KEYS, dtype)
    if config != original or not text.startswith(b"{"):  # transformers cannot read a byte-order mark
        text = json.dumps(config, indent=2).encode() + b"\n"
    dest.mkdir(parents=True, exist_ok=True)
    write_atomically(dest / CONFIG, text)


def asset_files(folder: Path) -> list[Path]:
    """The tokenizer's files, chat templates and generation config in a model's folder."""
    # A tokenizer's own code may be in any module, and may import the others.
    patterns = (*ASSET_PATTERNS, "*.py") if tokenizer_code(folder) else ASSET_PATTERNS
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if not file.is_dir()})


def tokenizer_code(folder: Path) -> str | None:
    """The class in the model's own code that `tokenizer_config.json` names, as `module.Class`, or None."""
    try:
        auto_map = json.loads((folder / "tokenizer_config.json").read_bytes())["auto_map"]
        classes = auto_map["AutoTokenizer"] if isinstance(auto_map, dict) else auto_map
        return str(classes[-1] or classes[0])
    except (OSError, ValueError, LookupError, TypeError):  # Loading the tokenizer reports a damaged file.
        return None
