"""What a family needs of SGLang, and how its replies are written."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Serving:
    """The settings that each of a family's servers gets. `rollout.servers.args` can override the flags."""

    flags: tuple[str, ...] = ()  # as on SGLang's command line
    cpu_flags: tuple[str, ...] = ()  # further ones, on a CPU
    environment: dict[str, str] = field(default_factory=dict)  # `{dtype}` stands for the server's dtype
    config: dict[str, Any] = field(default_factory=dict)  # set in the server's own copy of config.json
    # By SGLang's name for a setting, such as `ep_size`: the only value that works, and why.
    requires: dict[str, tuple[Any, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class ReplyFormat:
    """How the family's chat template writes tool calls and reasoning."""

    tool_parser: str | None = None  # SGLang's name for it; None: guess it from the template
    reasoning: tuple[str, str] = ("<think>", "</think>")  # a call between these two does not count
