"""The config sections that describe an agent, its gateway and its sandbox."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from megarl.config.section import Section

type Arguments = Annotated[list[str], Field(min_length=1)]


class GatewayConfig(Section):
    """`agent.gateway`: the HTTP server through which agents call the policy."""

    host: str = "127.0.0.1"
    """The address that the gateway listens on. With `0.0.0.0`, agents are given the machine's name."""
    max_request_mb: PositiveInt = 8
    """The largest request, in MiB."""


class SandboxConfig(Section):
    """`agent.sandbox`: an agent that is a program, run in a sandbox of its own for each episode."""

    command: Arguments | None = None
    """The agent's program and its arguments. One that is just `"{column}"` becomes the row's value."""
    setup: list[Arguments] = []
    """Commands that run before the agent."""
    judge: Arguments | None = None
    """A command that runs after the agent, and prints the reward as its last line."""
    files: dict[str, str] = {}
    """Files and folders that every command may read, as `{path inside: path outside}`."""
    judge_files: dict[str, str] = {}
    """Like `files`, but only the judge may read them."""
    variables: list[str] = []
    """The names of environment variables that are passed in."""
    provider: str = "bubblewrap"
    """`bubblewrap`, or your own `Provider` class by import path."""
    options: dict[str, Any] = {}
    """The provider's arguments. Those of `bubblewrap` are `network` and `memory_mb`."""
    stage_timeout: PositiveFloat = 600.0
    """Seconds for each of creating, a set-up command, judging and deleting."""
    creates_per_second: PositiveFloat | None = 3.0
    """The rate at which the whole run may create sandboxes, retries included. Null is no limit."""
    burst: PositiveInt = 8
    """Sandboxes that may be created at once, after a lull."""

    @model_validator(mode="after")
    def _has_a_command(self) -> Self:
        if not self.command and (self.setup or self.judge or self.files or self.judge_files):
            raise ValueError("agent.sandbox.command is required with the sandbox's other commands and files")
        return self


class AgentConfig(Section):
    """`agent`: multi-turn episodes, driven by the user's function or program."""

    function: str | None = None
    """An agent that runs in the rollout worker: `pkg.module:fn` or `file.py:fn`."""
    timeout: PositiveFloat = 1800.0
    """Seconds that the agent may take over one episode, not counting those without a server."""
    concurrency: PositiveInt = 256
    """Episodes that each rollout worker runs at once."""
    retries: NonNegativeInt = 2
    """Times that an episode begins again after a failure of infrastructure."""
    max_turns: PositiveInt = 256
    """The most requests in one episode."""
    max_tokens: PositiveInt = 262_144
    """The most tokens in all of one episode's sequences together."""
    penalty: float | None = None
    """The reward of an episode that fails by the policy's doing. With null it counts as any other failure."""
    tool_parser: str | None = None
    """One of SGLang's tool-call parsers. Null is the one that fits the chat template."""
    gateway: GatewayConfig = GatewayConfig()
    sandbox: SandboxConfig = SandboxConfig()

    @property
    def enabled(self) -> bool:
        return bool(self.function or self.sandbox.command)

    @model_validator(mode="after")
    def _runs_in_one_place(self) -> Self:
        if self.function and self.sandbox.command:
            raise ValueError("set agent.function or agent.sandbox.command, and not both")
        return self
