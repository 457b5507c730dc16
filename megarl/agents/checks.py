"""The checks of an agent's config that are made before the run starts."""

import inspect
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from megarl.agents.gateway.tools import parser_names
from megarl.agents.sandbox.loop import column_of, make_provider
from megarl.config.agent import SandboxConfig
from megarl.config.data import DataConfig
from megarl.config.plugins import import_object
from megarl.config.schema import Config
from megarl.data.files import PromptFile
from megarl.errors import MegarlError


def agent_problems(config: Config, files: Sequence[PromptFile]) -> Iterator[str]:
    """Yield a message for each fault in the agent's settings, or if nothing would give a reward."""
    agent, sandbox = config.agent, config.agent.sandbox
    needs_none = (
        config.sft or config.teacher.pools or config.rollout.function or agent.function or sandbox.judge
    )
    if not config.reward.function and not needs_none:
        yield "reward.function is required" + (", or agent.sandbox.judge" if sandbox.command else "")
    if agent.enabled and config.algorithm.overlong.tokens:
        yield "algorithm.overlong is for single responses; put a penalty on length into the agent's reward"
    for key in ("system_prompt", "prompt_template", "max_prompt_tokens", "apply_chat_template"):
        if agent.enabled and getattr(config.data, key) != DataConfig.model_fields[key].default:
            yield f"data.{key} would have no effect: an agent makes its own messages"
    if agent.enabled and agent.tool_parser and agent.tool_parser not in (names := parser_names()):
        yield f"agent.tool_parser: {agent.tool_parser!r} is not one of {', '.join(names)}"
    if agent.function:
        try:
            inspect.signature(import_object(agent.function)).bind("client", "model", "row")
        except MegarlError as error:
            yield f"agent.function: {error}"
        except (TypeError, ValueError):
            yield f"agent.function: {agent.function} must be a function of (client, model, row)"
    if sandbox.command:
        yield from _sandbox_problems(sandbox)
        yield from _argument_problems(sandbox, files)


def _sandbox_problems(sandbox: SandboxConfig) -> Iterator[str]:
    try:
        make_provider(sandbox)
    except Exception as error:
        yield f"agent.sandbox.provider: cannot make {sandbox.provider} with agent.sandbox.options: {error}"
    for key, mounts in (("files", sandbox.files), ("judge_files", sandbox.judge_files)):
        for inside, outside in mounts.items():
            if not inside.startswith("/"):
                yield f"agent.sandbox.{key}: {inside} must be an absolute path inside the sandbox"
            if not Path(outside).exists():
                yield f"agent.sandbox.{key}: there is no {outside}"
    for name in sandbox.variables:
        if name not in os.environ:
            yield f"agent.sandbox.variables: {name} is not set"


def _argument_problems(sandbox: SandboxConfig, files: Sequence[PromptFile]) -> Iterator[str]:
    """Check that each `{column}` in the commands is a whole argument, and that every row has it."""
    commands = [sandbox.command, *sandbox.setup, sandbox.judge]
    for argument in dict.fromkeys(argument for command in commands for argument in command or ()):
        if column := column_of(argument):
            yield from (f"agent.sandbox: {argument}: {where}" for f in files if (where := f.lacks(column)))
        elif any(not f.lacks(name) for name in re.findall(r"(?<!\$)\{(\w+)\}", argument) for f in files):
            yield (
                f"agent.sandbox: {argument!r:.80} has a column inside it, but a value is only ever a whole "
                """argument. For a shell, write [sh, -c, 'echo "$1"', sh, "{column}"]"""
            )
