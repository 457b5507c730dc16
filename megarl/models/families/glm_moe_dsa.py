"""GLM-5: DeepSeek-V3.2's blocks. A layer may reuse the keys that an earlier one chose."""

from dataclasses import replace

from megarl.models.architecture import Architecture
from megarl.models.families import deepseek_v32
from megarl.models.hf_config import HFConfig
from megarl.models.serving import ReplyFormat


def read(hf_config: HFConfig) -> Architecture:
    hf_config = hf_config.with_defaults(rms_norm_eps=1e-5)
    hf_config.require(indexer_rope_interleave=True)
    every, first = (hf_config.size(key, default=n) for key, n in _SCHEDULE.items())

    def reuses(layer: int) -> bool:
        return max(layer - first + 1, 0) % every > 0

    # transformers reads this list, and SGLang the two numbers.
    layers = range(hf_config.size("num_hidden_layers"))
    hf_config.require(indexer_types=["shared" if reuses(layer) else "full" for layer in layers])
    model = deepseek_v32.sparse(hf_config, 32, interleaved=True, reuses=reuses)
    served = model.serving.config | dict(zip(_SCHEDULE, (every, first), strict=True))
    return replace(model, serving=replace(model.serving, config=served), replies=ReplyFormat("glm47"))


_SCHEDULE = {"index_topk_freq": 1, "index_skip_topk_offset": 2}  # with transformers' defaults
