"""The gateway's HTTP server. It is not a proxy: no request of an agent reaches SGLang as it was sent."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Awaitable, Callable, Iterable

from aiohttp import web

from megarl.agents.gateway.apis.anthropic import MessagesExchange
from megarl.agents.gateway.apis.chat import ChatExchange
from megarl.agents.gateway.apis.responses import ResponsesExchange
from megarl.agents.gateway.episodes import Episode, EpisodeStore
from megarl.agents.gateway.protocol import ApiError, Event, Exchange, Reply
from megarl.agents.gateway.turns import Turns
from megarl.config.agent import GatewayConfig
from megarl.errors import MegarlError

_BACKLOG = 4096  # a step's episodes all connect at once
_APIS: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatExchange,
    "/v1/responses": ResponsesExchange,
    "/v1/messages": MessagesExchange,
}


class Gateway:
    """Serves the three APIs, and `GET /v1/models`, to the agents of one rollout worker."""

    def __init__(self, config: GatewayConfig, model: str, store: EpisodeStore, turns: Turns) -> None:
        self._config, self._model, self._store, self._turns = config, model, store, turns

    async def start(self) -> str:
        """Listen on a free port, and return the base URL for OpenAI's clients."""
        app = web.Application(client_max_size=self._config.max_request_mb << 20, middlewares=[_errors])
        app.add_routes([web.get("/v1/models", self._models), *(web.post(path, self._chat) for path in _APIS)])
        try:
            listener = socket.create_server((host := self._config.host, 0), backlog=_BACKLOG)
        except OSError as error:
            raise MegarlError(f"agent.gateway.host: cannot listen on {host}: {error}") from None
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=_BACKLOG).start()
        return f"http://{socket.gethostname() if host == '0.0.0.0' else host}:{listener.getsockname()[1]}/v1"

    async def close(self) -> None:
        await self._runner.cleanup()

    def _episode(self, http: web.Request) -> Episode:
        """The running episode whose key the request has, in either header. Raises a 401 if there is none."""
        bearer = http.headers.get("Authorization", "").partition(" ")[2].strip()
        episode = self._store.find(bearer) or self._store.find(http.headers.get("x-api-key", "").strip())
        if episode is None:
            raise ApiError(401, "invalid_api_key", "the API key is not that of an episode that is under way")
        return episode

    async def _models(self, http: web.Request) -> web.Response:
        self._episode(http)
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "megarl"}
        return web.json_response({"object": "list", "data": [model]})

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        stored = self._episode(http).stored  # Check the key before reading the body.
        if (http.content_length or 0) > http.client_max_size:
            raise web.HTTPRequestEntityTooLarge(http.client_max_size, http.content_length or 0)
        exchange = _APIS[http.path](await http.read(), self._model, stored)
        texts = asyncio.Queue[str | None]()
        # A streamed turn puts "" on the queue once it is accepted, and then its text. None marks the end.
        turn = self._turns.start(self._episode(http), exchange.request, texts.put_nowait)
        turn.add_done_callback(lambda _: texts.put_nowait(None))
        if await texts.get() is None:  # it is not streamed, or was refused
            return web.json_response(exchange.whole(_outcome(turn)))
        response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        )
        with contextlib.suppress(ConnectionError):
            await response.prepare(http)
            await _stream(response, exchange, texts, turn)
        return response


async def _stream(
    response: web.StreamResponse,
    exchange: Exchange,
    texts: asyncio.Queue[str | None],
    turn: asyncio.Task[Reply],
) -> None:
    """Send the turn as server-sent events. The last comes once the turn is stored."""

    async def send(events: Iterable[Event]) -> None:
        await response.write("".join(map(_framed, events)).encode())

    await send(exchange.first_events())
    while (text := await texts.get()) is not None:
        await send(exchange.text_events(text))
    try:
        await send(exchange.last_events(_outcome(turn)))
    except ApiError as error:
        await send([exchange.error_event(error)])


def _framed(event: Event) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"


def _outcome(turn: asyncio.Task[Reply]) -> Reply:
    """The reply of a turn that has ended, or the `ApiError` that the agent should get in its place."""
    if turn.cancelled():
        raise ApiError(401, "invalid_api_key", "the episode has ended")
    if (error := turn.exception()) and not isinstance(error, ApiError):
        raise ApiError(500, "server_error", "the run has failed; its console says why")
    return turn.result()


@web.middleware
async def _errors(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """Answer each refused request with an error in its API's format."""
    try:
        return await handler(request)
    except ApiError as error:
        refusal = error
    except web.HTTPRequestEntityTooLarge:
        limit = f"{request.client_max_size >> 20} MiB (agent.gateway.max_request_mb)"
        refusal = ApiError(413, "request_too_large", f"the request is larger than {limit}")
    except web.HTTPClientError as error:
        routes = f"the gateway has only GET /v1/models, and POST {', '.join(_APIS)}"
        refusal = ApiError(error.status, "unknown_url", routes)
    api = MessagesExchange if request.path.startswith("/v1/messages") else ChatExchange
    # The clients would otherwise try a 500 again.
    return web.json_response(
        api.error_body(refusal), status=refusal.status, headers={"x-should-retry": "false"}
    )
