"""Real SGLang servers for tests."""

import contextlib
import json
import urllib.request

from megarl.config.rollout import ServersConfig
from megarl.rollout.server import Server, ServerSpec


@contextlib.contextmanager
def running_server(model, logs, *, name="server-0", dtype="float32", routes=False, sync_flags=(), **servers):
    """Yields (Server, Endpoint). `servers` are keys of `rollout.servers`: tp, ep, args."""
    spec = ServerSpec(model, "cpu", dtype, ServersConfig(**servers), logs, routes, list(sync_flags))
    server = Server(name, spec)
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
