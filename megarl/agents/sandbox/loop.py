"""Running an agent that is a program: create, set up, run, judge, and always delete."""

import asyncio
import json
import os
import re
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from megarl.agents.loops import Access, InfrastructureError, timed_out
from megarl.agents.sandbox.provider import Command, Exit, Provider
from megarl.agents.sandbox.unlabelled import unlabelled
from megarl.config.agent import AgentConfig, SandboxConfig
from megarl.config.data import DataConfig
from megarl.config.plugins import import_object
from megarl.data.files import Prompt
from megarl.rewards.failures import Notices
from megarl.rewards.function import as_score
from megarl.rewards.scores import ERROR, OK, Score

# Calls the run's one `CreateBudget.reserve`, and returns the seconds to wait before creating a sandbox.
type Reserve = Callable[[], Awaitable[float]]


def make_provider(config: SandboxConfig) -> Provider:
    """Create the provider that `agent.sandbox.provider` names, with `agent.sandbox.options`."""
    built_in = "megarl.agents.sandbox.bubblewrap:Bubblewrap"
    provider_class = import_object(built_in if config.provider == "bubblewrap" else config.provider)
    provider: Provider = provider_class(**config.options)
    return provider


def column_of(argument: str) -> str | None:
    """The column that an argument of the form `{column}` names, or None for any other argument.

    Only a whole argument is ever replaced, so that no value can end up inside a shell's command line.
    """
    match = re.fullmatch(r"\{(\w+)\}", argument)
    return match[1] if match else None


def client_variables(base_url: str, key: str, model: str) -> dict[str, str]:
    """The environment in which OpenAI's and Anthropic's clients find the gateway by themselves."""
    urls = {"OPENAI": base_url, "ANTHROPIC": base_url.removesuffix("/v1")}
    settings = {
        f"{maker}_{name}": value
        for maker, url in urls.items()
        for name, value in (("BASE_URL", url), ("API_KEY", key), ("MODEL", model))
    }
    return settings | {"OPENAI_AGENTS_DISABLE_TRACING": "1"}  # or that SDK would upload each episode


class SandboxLoop:
    """Runs `agent.sandbox.command`, in a new sandbox for each episode."""

    def __init__(
        self,
        config: AgentConfig,
        data: DataConfig,
        base_url: str,
        model: str,
        reserve: Reserve,
        notices: Notices,
    ) -> None:
        self._config, self._seconds, self._data = config.sandbox, config.timeout, data
        self._base_url, self._model, self._reserve, self._notices = base_url, model, reserve, notices
        self._provider = make_provider(config.sandbox)

    async def run(self, prompt: Prompt, access: Access) -> Score | None:
        config, name = self._config, f"megarl-{secrets.token_hex(8)}"
        await asyncio.sleep(await self._reserve())
        try:
            inside = await self._stage("create", self._provider.create(name, prompt.row, self._base_url))
            for number, arguments in enumerate(config.setup, 1):
                await self._hook(f"set-up command {number}", name, self._command(arguments, prompt.row))
            if failure := await self._agent(name, prompt, inside, access):
                return failure
            return await self._judge(name, prompt) if config.judge else None
        finally:
            await _uninterrupted(self._delete(name))

    def close(self) -> None:
        """Nothing is left to release: each episode deletes its own sandbox."""

    async def _agent(self, name: str, prompt: Prompt, base_url: str, access: Access) -> Score | None:
        """Run the agent's command, with the unlabelled row on stdin. Returns a score only if it fails."""
        assert self._config.command is not None
        row = unlabelled(prompt.row, self._data)
        try:
            async with access() as episode:
                key = episode.key
                variables = client_variables(base_url, key, self._model)
                command = self._command(self._config.command, prompt.row, row, variables)
                ended = await _as_infrastructure("the agent's command", self._provider.run(name, command))
        except TimeoutError:
            return timed_out(self._seconds)
        if ended.code and not episode.ran_out:  # one that reached a limit is judged as far as it got
            return Score(None, ERROR, _describe(ended).replace(key, "(its key)"))
        return None

    async def _judge(self, name: str, prompt: Prompt) -> Score:
        """Run the judge, and read the reward from the last line that it prints."""
        assert self._config.judge is not None
        command = self._command(self._config.judge, prompt.row, files=self._config.judge_files)
        line = (await self._hook("the judge", name, command)).stdout.strip().rpartition("\n")[2]
        try:
            score = as_score(float(line))
        except ValueError:
            score = Score(None, ERROR)
        if score.status != OK:
            raise InfrastructureError(f"the judge's last line is not a finite number: {line!r:.80}")
        return score

    async def _delete(self, name: str) -> None:
        try:
            await self._stage("delete", self._provider.delete(name))
        except InfrastructureError as error:  # The episode is still valid, so only warn.
            self._notices.failed("the sandbox", "delete", Score(None, ERROR, f"{name} may be left: {error}"))

    def _command(
        self,
        arguments: list[str],
        row: dict[str, Any],
        stdin: dict[str, Any] | None = None,
        variables: dict[str, str] | None = None,
        files: dict[str, str] | None = None,
    ) -> Command:
        """Build a command, with the row's values for `{column}` arguments. `stdin` defaults to the row."""
        values = [row[column] if (column := column_of(each)) else each for each in arguments]
        return Command(
            arguments=[value if isinstance(value, str) else json.dumps(value) for value in values],
            stdin=json.dumps(row if stdin is None else stdin).encode() + b"\n",
            files=self._config.files | (files or {}),
            environment={name: os.environ[name] for name in self._config.variables} | (variables or {}),
        )

    async def _hook(self, stage: str, name: str, command: Command) -> Exit:
        """Run a set-up command or the judge. An error exit is a failure of infrastructure."""
        ended = await self._stage(stage, self._provider.run(name, command))
        if ended.code:
            raise InfrastructureError(f"{stage} {_describe(ended)}")
        return ended

    async def _stage[T](self, stage: str, call: Awaitable[T]) -> T:
        """Await a call to the provider, for `agent.sandbox.stage_timeout` at most."""
        try:
            return await asyncio.wait_for(
                _as_infrastructure(stage, call), seconds := self._config.stage_timeout
            )
        except TimeoutError:
            raise InfrastructureError(
                f"{stage} ran past agent.sandbox.stage_timeout ({seconds:g} s)"
            ) from None


async def _as_infrastructure[T](stage: str, call: Awaitable[T]) -> T:
    """Await a call to the provider, and turn whatever it raises into an `InfrastructureError`."""
    try:
        return await call
    except Exception as error:
        raise InfrastructureError(f"{stage} failed with {type(error).__name__}: {error!s:.500}") from error


async def _uninterrupted(work: Awaitable[None]) -> None:
    """Await `work` to its end. If the caller is cancelled meanwhile, that takes effect afterwards."""
    task, cancelled = asyncio.ensure_future(work), False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            cancelled = True
    if cancelled:
        raise asyncio.CancelledError
    task.result()


def _describe(ended: Exit) -> str:
    return f"ended with status {ended.code}: {ended.stderr.strip()[-500:]}"
