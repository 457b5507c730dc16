"""What a family needs of SGLang, and how its replies are written."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from megarl.models.blocks.block import Block
from megarl.models.blocks.sizes import ServerRanks

# SGLang would give recurrent states half of a CPU machine's memory. It sets three aside for each request.
_CPU_STATE_BYTES = 1 << 30
_FEWEST_CPU_STATES, _MOST_CPU_STATES = 3 * 4, 3 * 256


@dataclass(frozen=True, kw_only=True)
class Serving:
    """The settings that each of a family's servers gets. `rollout.servers.args` can override the flags."""

    flags: tuple[str, ...] = ()  # as on SGLang's command line
    cpu_flags: tuple[str, ...] = ()  # further ones, on a CPU
    environment: dict[str, str] = field(default_factory=dict)  # `{dtype}` stands for the server's dtype
    config: dict[str, Any] = field(default_factory=dict)  # set in the server's own copy of config.json
    # By SGLang's name for a setting, such as `ep_size`: the only value that works, and why.
    requires: dict[str, tuple[Any, str]] = field(default_factory=dict)

    def edit(self, values: dict[str, Any]) -> dict[str, Any]:
        """The server's config.json, given the model's. A mapping in `config` adds to the model's own."""
        return values | {
            key: (values.get(key) or {}) | value if isinstance(value, dict) else value
            for key, value in self.config.items()
        }


def recurrent_serving(blocks: Iterable[Block], **others: Any) -> Serving:
    """The settings for a model of which some `blocks` have a recurrent state. `others` are further fields."""
    state = sum(block.cache(ServerRanks(1, 1, {})).state_bytes for block in blocks)
    states = min(max(int(_CPU_STATE_BYTES / state), _FEWEST_CPU_STATES), _MOST_CPU_STATES)
    return Serving(
        cpu_flags=(
            *("--mamba-radix-cache-strategy", "no_buffer", "--disable-overlap-schedule"),
            *("--max-mamba-cache-size", str(states)),
        ),
        environment={"SGLANG_MAMBA_CONV_DTYPE": "{dtype}"},  # or it rounds the last inputs to bfloat16
        **others,
    )


@dataclass(frozen=True)
class ReplyFormat:
    """How the family's chat template writes tool calls and reasoning."""

    tool_parser: str | None = None  # SGLang's name for it; None: guess it from the template
    reasoning: tuple[str, str] = ("<think>", "</think>")  # a call between these two does not count
    answer_opening: str = ""  # what follows the reasoning if no tool is called
    call_end: str = ""  # a stop token that the parser needs to see
    thought_field: str | None = None  # the field of a message in which the template wants its reasoning
    header_end: str = ""  # ends the header with which an answer with no reasoning begins
