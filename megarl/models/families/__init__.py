"""The model families, one in each file. A family's `read` turns `config.json` into an `Architecture`."""

import difflib
import json
from collections.abc import Callable
from pathlib import Path

from megarl.errors import MegarlError
from megarl.models.architecture import Architecture
from megarl.models.families import (
    deepseek_v3,
    deepseek_v4,
    deepseek_v32,
    glm4_moe,
    glm4_moe_lite,
    glm_moe_dsa,
    gpt_oss,
    granitemoe,
    kimi_k2,
    llama,
    minimax_m2,
    mixtral,
    nemotron_h,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
)
from megarl.models.hf_config import HFConfig

# By `model_type`.
FAMILIES: dict[str, Callable[[HFConfig], Architecture]] = {
    "deepseek_v3": deepseek_v3.read,
    "deepseek_v32": deepseek_v32.read,
    "deepseek_v4": deepseek_v4.read,
    "glm4_moe": glm4_moe.read,
    "glm4_moe_lite": glm4_moe_lite.read,
    "glm_moe_dsa": glm_moe_dsa.read,
    "gpt_oss": gpt_oss.read,
    "granitemoe": granitemoe.read,
    "kimi_k2": kimi_k2.read,
    "llama": llama.read,
    "minimax_m2": minimax_m2.read,
    "mixtral": mixtral.read,
    "nemotron_h": nemotron_h.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "qwen3_5": qwen3_5.read,
    "qwen3_5_moe": qwen3_5_moe.read,
    "qwen3_moe": qwen3_moe.read,
    "qwen3_next": qwen3_next.read,
}


def read_architecture(folder: Path) -> Architecture:
    """Read the model that `folder/config.json` describes. An unsupported value is refused by name."""
    file = folder / "config.json"
    try:
        values = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise MegarlError(f"cannot read {file}: {error}") from error
    if not isinstance(values, dict):
        raise MegarlError(f"{file} does not hold a JSON object")
    hf_config = HFConfig(values)
    try:
        if (family := str(values.get("model_type"))) not in FAMILIES:
            hf_config.refuse("model_type", _advice(family))
        return FAMILIES[family](hf_config)
    except MegarlError as error:
        raise MegarlError(f"{file}: {error}") from None


def _advice(model_type: str) -> str:
    if model_type.startswith("glm5_next"):
        return "SGLang has only GPU kernels for GLM-5.3-Flash's pooled indexer, so megarl cannot test it"
    [nearest] = difflib.get_close_matches(model_type[:80].lower(), FAMILIES, n=1, cutoff=0)
    return (
        f"the families are {', '.join(FAMILIES)}. The nearest by name is {nearest}. "
        'To add one, see "Adding a family" in CONTRIBUTING.md'
    )
