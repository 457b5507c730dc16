"""Reading `config.json`, in the spellings of transformers 4 and 5, and refusing what we do not implement."""

import json
import math
from typing import Any, NoReturn

from megarl.errors import MegarlError
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.block import Block
from megarl.models.blocks.dense_mlp import DenseMLP
from megarl.models.blocks.experts import Experts
from megarl.models.rope import Llama3Scaling, Rope, YarnScaling

_ROPE_KEYS = {
    "default": set(),
    "llama3": {"factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"},
    "yarn": {
        "factor",
        "original_max_position_embeddings",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
    },
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# Upper limits. The tables of tensors grow with these numbers, so an absurd one must not reach them.
_MOST = {"num_hidden_layers": 1024, "num_attention_heads": 4096} | dict.fromkeys(_EXPERT_COUNTS, 4096)


class HFConfig:
    """The values of one `config.json`, read with checks of their type and range. A null counts as absent.

    A default that a family passes must be the one that transformers gives that family.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}

    def with_defaults(self, **defaults: Any) -> "HFConfig":
        """The same values, and these for the keys that are absent."""
        return HFConfig(defaults | self.values)

    def refuse(self, key: str, why: str = "") -> NoReturn:
        """Raise the error that this key's value is not supported."""
        reason = f"; {why}" if why else ""
        raise MegarlError(f"{key}: {json.dumps(self.values.get(key))} is not supported{reason}")

    def size(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        """Read a whole number, under the first of `keys` that is present."""
        key = next((key for key in keys if key in self.values), keys[0])
        value = self._get(key, default)
        most = _MOST.get(key, 2**31 - 1)
        if type(value) is not int or not least <= value <= most:
            self.refuse(key, f"it must be a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """Read a positive, finite number."""
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(key, "it must be a positive number")
        return float(value)

    def flag(self, key: str) -> bool:
        """Read a boolean, which is false if absent."""
        value = self._get(key, False)
        if type(value) is not bool:
            self.refuse(key, "it must be true or false")
        return value

    def require(self, **allowed: Any) -> None:
        """Refuse each of these keys unless it is absent or has the given value."""
        for key, value in allowed.items():
            if self.values.get(key, value) != value:
                self.refuse(key, f"only {json.dumps(value)} is")

    def common(self, *, norm_eps: float = 1e-6) -> dict[str, Any]:
        """The fields of `Architecture` that all families spell alike."""
        self.require(hidden_act="silu", dual_chunk_attention_config=None)
        vocabulary = self.size("vocab_size")
        pad = self.size("pad_token_id", least=-1) if "pad_token_id" in self.values else None
        return {
            "family": self.values["model_type"],
            "vocab_size": vocabulary,
            "max_positions": self.size("max_position_embeddings"),
            "hidden_size": self.size("hidden_size"),
            "norm_eps": self.number("rms_norm_eps", norm_eps),
            "tied": self.flag("tie_word_embeddings"),
            "pad_token": vocabulary - 1 if pad == -1 else pad,
        }

    def layers(self, mixers: Block | list[Block], mlps: Block | list[Block]) -> tuple[tuple[Block, ...], ...]:
        """Pair attention, or what takes its place, with MLPs. Each is one block for all layers, or a list."""
        count = self.size("num_hidden_layers")
        if isinstance(mixers, Block):
            self.require(layer_types=["full_attention"] * count)
        columns = ([blocks] * count if isinstance(blocks, Block) else blocks for blocks in (mixers, mlps))
        return tuple(zip(*columns, strict=True))

    def dense_mlp(self) -> DenseMLP:
        return DenseMLP(self.size("intermediate_size"))

    def attention(self, *, head_dim: int | None = None, **options: Any) -> Attention:
        """Read grouped-query attention. `head_dim` is the family's default; `options` are further fields."""
        heads = self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads", default=heads)
        if heads % kv_heads:
            self.refuse("num_key_value_heads", "it must divide num_attention_heads")
        head_dim = self.size("head_dim", default=head_dim or self.size("hidden_size") // heads)
        return Attention(heads, kv_heads, head_dim, **options)

    def experts(self, **options: Any) -> Experts:
        """Read the number of experts and top-k. `options` are the other fields of `Experts`."""
        count = self.size(*_EXPERT_COUNTS)
        experts = Experts(count, self.size("num_experts_per_tok"), **options)
        if experts.top_k > count:
            self.refuse("num_experts_per_tok", f"there are {count} experts")
        if experts.top_k == 1 and experts.normalize:
            self.refuse("num_experts_per_tok", "a single normalised weight gives the router no gradient")
        return experts

    def rope(self, head_dim: int, *, base: float = 1e4, share: float | None = None) -> Rope:
        """Read RoPE from `rope_scaling` (transformers 4) or `rope_parameters` (transformers 5).

        `base` is the family's default `rope_theta`. `share` is its default `partial_rotary_factor`, or None
        if the family always rotates whole heads.
        """
        key = "rope_scaling" if self.values.get("rope_scaling") else "rope_parameters"
        given = self.values.get(key, {})
        if not isinstance(given, dict):
            self.refuse(key, "it must be a mapping")
        given = HFConfig(given).values
        # A scaling that was added by hand to a file of transformers 5 must not lose the base.
        outer = {"rope_theta": base, "partial_rotary_factor": share or 1.0}
        for place in (self.values, self.values.get("rope_parameters")):
            outer |= {name: place[name] for name in outer if isinstance(place, dict) and name in place}
        rope = HFConfig(outer | given)
        kind = str(given.get("rope_type", given.get("type", "default")))
        if kind not in _ROPE_KEYS:
            self.refuse(key, f"the RoPE types are {', '.join(_ROPE_KEYS)}")
        for name in sorted(given.keys() - _ROPE_KEYS[kind] - outer.keys() - {"type", "rope_type"}):
            self.refuse(key, f"{name} is not implemented for {kind} RoPE")
        if kind != "default":  # transformers and SGLang do not agree on whether one at the top level counts
            original = "original_max_position_embeddings"
            self.require(**{original: given.get(original, self.size("max_position_embeddings"))})
        if share is None or kind == "yarn":
            rope.require(partial_rotary_factor=1.0)
        dims = int(head_dim * rope.number("partial_rotary_factor"))
        return Rope(
            rope.number("rope_theta"), dims, rope._scaling(kind, self.size("max_position_embeddings"))
        )

    def plain_rope(self, *, base: float = 1e4) -> Rope:
        """Read unscaled RoPE, for a family in which SGLang ignores both scaling and `head_dim`."""
        head_dim = self.size("hidden_size") // self.size("num_attention_heads")
        self.require(head_dim=head_dim)
        if (rope := self.rope(head_dim, base=base)).scaling:
            self.refuse(
                "rope_scaling" if "rope_scaling" in self.values else "rope_parameters", "SGLang ignores it"
            )
        return rope

    def _scaling(self, kind: str, positions: int) -> Llama3Scaling | YarnScaling | None:
        if kind == "default":
            return None
        stretch = self.number("factor"), self.size("original_max_position_embeddings", default=positions)
        if kind == "llama3":
            return Llama3Scaling(*stretch, self.number("low_freq_factor"), self.number("high_freq_factor"))
        betas = self.number("beta_fast", 32), self.number("beta_slow", 1)
        truncate = self.with_defaults(truncate=True).flag("truncate")
        if self.values.get("mscale_all_dim"):
            return YarnScaling(
                *stretch, *betas, self.number("mscale"), self.number("mscale_all_dim"), truncate
            )
        self.require(mscale=1.0)  # transformers and SGLang disagree on what it means alone
        return YarnScaling(*stretch, *betas, 1.0, 0.0, truncate)

    def _get(self, key: str, default: Any) -> Any:
        if (value := self.values.get(key, default)) is None:
            raise MegarlError(f"{key} is missing")
        return value
