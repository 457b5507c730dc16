"""Running an agent that is a Python function, in the rollout worker's process."""

import asyncio
import contextlib
import copy
import inspect
import ssl
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import httpx
import openai

from megarl.agents.loops import Access, timed_out
from megarl.config.agent import AgentConfig
from megarl.config.plugins import import_object
from megarl.data.files import Prompt
from megarl.rewards.function import as_score, describe
from megarl.rewards.scores import ERROR, Score


class FunctionLoop:
    """Runs `agent.function`, giving it an OpenAI client that points at the gateway.

    Agents run on an event loop of their own, in another thread, so that one that blocks stalls neither the
    gateway nor a weight sync.
    """

    def __init__(self, config: AgentConfig, base_url: str, model: str) -> None:
        assert config.function is not None
        self._function: Callable[..., Any] = import_object(config.function)
        self._is_async = any(
            map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__))
        )
        self._model, self._seconds = model, config.timeout
        self._client_options = {"base_url": base_url, "timeout": None, "max_retries": 0}
        # Requests to the gateway must bypass any proxy in the environment. All clients share one TLS context,
        # since making the default one takes 20 ms.
        self._http_options: dict[str, Any] = {
            "trust_env": False,
            "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        }
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(2 * config.concurrency))
        threading.Thread(target=self._serve, daemon=True).start()

    async def run(self, prompt: Prompt, access: Access) -> Score | None:
        try:
            async with access() as episode:
                call = self._call(episode.key, copy.deepcopy(prompt.row))
                return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self._loop))
        except TimeoutError:
            return timed_out(self._seconds)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _serve(self) -> None:
        """Run the agents' event loop until `close`."""
        # On exit, the runner ends the tasks and async generators that are left.
        with asyncio.Runner(loop_factory=lambda: self._loop):
            while True:
                # A task that an agent started may raise these, which must not stop the other agents.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    return self._loop.run_forever()

    async def _call(self, key: str, row: dict[str, Any]) -> Score | None:
        """Call the agent, and turn what it returns or raises into a score."""
        options: dict[str, Any] = self._client_options | {"api_key": key}
        try:
            if self._is_async:
                async with httpx.AsyncClient(**self._http_options) as http:
                    value = await self._function(
                        openai.AsyncOpenAI(http_client=http, **options), self._model, row
                    )
            else:
                with httpx.Client(**self._http_options) as blocking:
                    client = openai.OpenAI(http_client=blocking, **options)
                    value = await _in_own_thread(self._function, client, self._model, row)
        except BaseException as error:  # including `sys.exit`, and a `CancelledError` of the agent's own
            if isinstance(error, Exception):
                traceback.print_exc()  # to the worker's log
            return Score(None, ERROR, describe(error))
        return None if value is None else as_score(value)


async def _in_own_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """Run a blocking function in a new thread.

    A thread cannot be stopped, so a thread pool would lose one for good to each agent that hangs.
    """
    outcome = Future[Any]()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(outcome)
