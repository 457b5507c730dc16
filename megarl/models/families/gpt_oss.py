"""gpt-oss: attention with sinks, in windows on every other layer, and experts with biases."""

from dataclasses import replace

from megarl.models.architecture import Architecture
from megarl.models.blocks.block import Block
from megarl.models.blocks.clamped_experts import ClampedExperts
from megarl.models.blocks.sink_attention import SinkAttention
from megarl.models.hf_config import HFConfig
from megarl.models.serving import ReplyFormat, Serving

_SERVING = Serving(
    # SGLang refuses `torch_native` for this family by name, and without AMX this one falls back to it.
    cpu_flags=("--attention-backend", "intel_amx"),
    requires={"ep_size": (1, "SGLang's loader does not divide gpt-oss's unquantised experts; use tp alone")},
)


def read(hf_config: HFConfig) -> Architecture:
    hf_config.require(attention_bias=True, swiglu_alpha=1.702, hidden_act_alpha=1.702)
    count, window = hf_config.size("num_hidden_layers"), hf_config.size("sliding_window", default=128)
    kinds = hf_config.values.get("layer_types") or [_KINDS[layer % 2] for layer in range(count)]
    if not isinstance(kinds, list) or len(kinds) != count or any(kind not in _KINDS for kind in kinds):
        hf_config.refuse("layer_types", f"each of {count} layers needs {' or '.join(_KINDS)}")
    if not hf_config.values.keys() & {"rope_scaling", "rope_parameters"}:
        hf_config.refuse("rope_parameters", "transformers would take YaRN, and SGLang would not")
    attention = SinkAttention(**vars(hf_config.attention(head_dim=64, qkv_bias=True)))
    mixers: list[Block] = [replace(attention, window=window if kind == _KINDS[0] else None) for kind in kinds]
    experts = hf_config.experts(width=hf_config.size("intermediate_size"))
    limit = hf_config.number("swiglu_limit", 7.0)
    return Architecture(
        **hf_config.common(norm_eps=1e-5),
        rope=hf_config.rope(attention.head_dim, base=150000.0),
        layers=hf_config.layers(mixers, ClampedExperts(**vars(experts), limit=limit)),
        serving=replace(_SERVING, config={"layer_types": kinds, "swiglu_limit": limit}),
        replies=ReplyFormat(
            "gpt-oss",
            ("<|channel|>analysis<|message|>", "<|end|>"),
            answer_opening="<|start|>assistant<|channel|>final<|message|>",
            header_end="<|message|>",
            call_end="<|call|>",
            thought_field="thinking",
        ),
    )


_KINDS = "sliding_attention", "full_attention"
