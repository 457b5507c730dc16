"""Real SGLang servers for tests."""

import atexit
import contextlib
import dataclasses
import functools
import json
import tempfile
import urllib.request
from pathlib import Path

import aiohttp
from aiohttp import web

from megarl.config.rollout import ServersConfig
from megarl.inference.server import ServerProcess, ServerSpec, preload_sglang


@functools.cache
def _fork_server():
    """One import of SGLang for all the servers that this process starts. It ends with this process."""
    logs = tempfile.TemporaryDirectory(prefix="megarl-")
    process, address = preload_sglang(Path(logs.name))
    atexit.register(logs.cleanup)
    atexit.register(process.stop)
    return address


@contextlib.contextmanager
def running_server(model, logs, *, name="server-0", dtype="float32", routes=False, sync_flags=(), **servers):
    """Yields (ServerProcess, Endpoint). `servers` are keys of `rollout.servers`: tp, ep, args."""
    spec = ServerSpec(
        model,
        "cpu",
        dtype,
        ServersConfig(**servers),
        logs,
        routes,
        list(sync_flags),
        fork_server=_fork_server(),
    )
    server = ServerProcess(name, spec)
    try:
        yield server, server.start()
    finally:
        server.stop()


def post(endpoint, route, **body):
    key = endpoint.api_key if route == "generate" else endpoint.admin_key
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{endpoint.url}/{route}", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as reply:
        return json.loads(reply.read() or "null")


def requests_in(body):
    """The requests of a batch, or else the body itself."""
    if not isinstance(body.get("sampling_params"), list):
        return [body]
    pairs = zip(body["input_ids"], body["sampling_params"], strict=True)
    return [body | {"input_ids": ids, "sampling_params": params} for ids, params in pairs]


@contextlib.asynccontextmanager
async def proxy(server, meddle=None, name="proxy"):
    """`meddle(body)` may answer a call, or change a request that is in no batch.

    Yields the endpoint and the requests seen.
    """
    seen = []

    async def handle(request):
        seen.extend(requests := requests_in(body := await request.json()))
        for each in requests:
            if meddle and (answer := await meddle(each)) is not None:
                return answer
        headers = {"Authorization": request.headers["Authorization"]}
        async with aiohttp.request("POST", server.url + request.path, json=body, headers=headers) as reply:
            return web.Response(status=reply.status, body=await reply.read())

    runner = web.ServerRunner(web.Server(handle, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield dataclasses.replace(server, name=name, url=f"http://127.0.0.1:{runner.addresses[0][1]}"), seen
    await runner.cleanup()
