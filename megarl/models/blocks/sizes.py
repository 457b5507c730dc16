"""The terms in which a block is asked for its memory, and answers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from megarl.config.schema import Config

FLOAT32 = 4  # bytes


@dataclass(frozen=True)
class Footprint:
    """The bytes that a part of the model takes for one micro-batch."""

    kept: float  # from its forward pass until its backward pass
    transient: float  # beyond that, at the worst moment of either pass


@dataclass(frozen=True)
class PassSizes:
    """The sizes of a full micro-batch on one learner rank.

    Attention and dense MLPs see all of a CP rank's tokens, and a share of the columns. Between them, sequence
    parallelism leaves a rank all columns, and a share of the tokens.
    """

    config: Config
    hidden_size: int
    width: int  # the bytes in one value of `model.dtype`
    shared: bool  # prefixes are shared, so the tokens are the rows of a prefix tree

    @property
    def tokens(self) -> float:
        """A CP rank's tokens."""
        return self.config.learner.max_tokens_per_microbatch / self.config.parallel.cp

    @property
    def own_tokens(self) -> float:
        """This rank's share of them under sequence parallelism."""
        return self.tokens / self.config.parallel.tp

    @property
    def hidden(self) -> float:
        """The bytes of the hidden states between blocks."""
        return self.own_tokens * self.hidden_size * self.width

    @property
    def gathered(self) -> float:
        """The bytes of the hidden states once they are gathered from the TP ranks."""
        return self.tokens * self.hidden_size * self.width

    def columns(self, count: float) -> float:
        """The bytes of a tensor with `count` values for each token, divided among the TP ranks."""
        return self.tokens * count / self.config.parallel.tp * self.width


@dataclass(frozen=True)
class ServerRanks:
    """How one SGLang server divides a model."""

    tp: int
    ep: int
    flags: dict[str, Any]  # the fields of SGLang's that `rollout.servers.args` sets

    @property
    def attention(self) -> int:
        """The ranks that divide attention. With DP attention, each group of so many has its own copy."""
        return self.tp // int(self.flags.get("attn_dp_size", 1))

    @property
    def attention_name(self) -> str:
        """What a message calls that number."""
        groups = "" if self.attention == self.tp else " / attn_dp_size"
        return f"rollout.servers.tp{groups} ({self.attention})"


class CacheSize(NamedTuple):
    """What one rank of a server keeps for a block, in numbers of values."""

    token: float = 0  # in the KV cache, for each token
    fixed: float = 0  # once, in the model's dtype, such as a second copy of a weight
    state_bytes: float = 0  # for each recurrent state: a running request's, or a cached prefix's
