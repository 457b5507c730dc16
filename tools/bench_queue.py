"""Measures the queue in front of the servers: how full it keeps a small cache, and how long a pause takes.

docs/performance.md has the method.
"""

import asyncio
import json
import tempfile
import time
from pathlib import Path
from statistics import fmean, quantiles

import numpy as np
import pybase64
import typer
from aiohttp import web
from aiohttp.test_utils import TestServer
from random_moe import route_format, save_random_moe, server

from megarl.config.rollout import RolloutConfig
from megarl.inference.admin import AdminClient, request
from megarl.inference.balancer import ServerAffinity, Session
from megarl.inference.client import InferenceClient
from megarl.inference.generation import Generation, RouteFormat, SamplingParams
from megarl.records import Endpoint

app = typer.Typer(add_completion=False)


@app.command()
def cache(
    groups: int = 16, size: int = 8, prompt: int = 48, longest: int = 256, sync_seconds: float = 8
) -> None:
    """One step on a real server whose cache holds a quarter of it, with a sync every so often."""
    rng = np.random.default_rng(0)
    prompts = rng.integers(8192, size=(groups, prompt)).tolist()
    lengths = rng.integers(longest // 8, longest + 1, (groups, size)).tolist()
    tokens = groups * prompt + int(np.sum(lengths))
    with tempfile.TemporaryDirectory() as scratch:
        model = save_random_moe(Path(scratch, "model"))
        with server(model, "float32", 1, max_total_tokens=tokens // 4) as endpoint:
            print(f"{tokens} distinct tokens in the step, {endpoint.capacity.tokens} in the cache")
            for in_place in (False, True):
                asyncio.run(_fill(endpoint, route_format(model), prompts, lengths, in_place, sync_seconds))
        print(f"{Path(scratch, 'server.log').read_text().count('Retract')} retractions in the server's log")


async def _fill(
    endpoint: Endpoint,
    routes: RouteFormat | None,
    prompts: list[list[int]],
    lengths: list[list[int]],
    in_place: bool,
    sync_seconds: float,
) -> None:
    admin, version, usage = AdminClient(endpoint, 600), 0, []
    client = InferenceClient(RolloutConfig(), "in_place" if in_place else "abort")
    admin.flush_cache()
    admin.update_weight_version(version)
    client.balancer.set_servers([endpoint])
    client.balancer.resume(version)
    affinities = [ServerAffinity((number,), len(each)) for number, each in enumerate(lengths)]
    running = asyncio.gather(
        *(
            client.complete(
                Generation(prompt, seed), SamplingParams(length, 1.0, frozenset(), routes), Session(at)
            )
            for prompt, group, at in zip(prompts, lengths, affinities, strict=True)
            for seed, length in enumerate(group)
        )
    )
    start = synced = time.monotonic()
    while not (await asyncio.wait([running], timeout=0.1))[0]:
        if client.balancer.waiting:
            reply = await asyncio.to_thread(request, "GET", f"{endpoint.url}/v1/loads", endpoint.api_key, 60)
            usage.append(reply.json()["loads"][0]["num_used_tokens"] / endpoint.capacity.tokens)
        if time.monotonic() - synced > sync_seconds:
            await client.pause()
            await asyncio.to_thread(_sync, admin, version := version + 1, in_place)
            client.balancer.resume(version)
            synced = time.monotonic()
    running.result()
    await client.close()
    counts, deciles = client.counts, quantiles(usage, n=10)
    print(
        f"{'in_place' if in_place else 'abort':9}{time.monotonic() - start:.0f} s, {version} syncs. While "
        f"requests wait the cache is {fmean(usage):.0%} full (first decile {deciles[0]:.0%}, median "
        f"{deciles[4]:.0%}). {counts.generated_tokens} tokens kept, {counts.reprefill_tokens} prefilled "
        f"again, {counts.retractions} retractions"
    )


def _sync(admin: AdminClient, version: int, in_place: bool) -> None:
    admin.pause_generation("in_place" if in_place else "abort")
    if not in_place:
        admin.flush_cache()
    admin.update_weight_version(version)
    admin.continue_generation()


@app.command()
def pause(requests: int = 160, tokens: int = 4096, layers: int = 48, top_k: int = 8) -> None:
    """Abort requests on a mock server that answers each with so many tokens, with routes and without."""
    for routes in (None, RouteFormat(layers, tuple(range(layers)), 128, top_k)):
        paused, decoded = asyncio.run(_abort(requests, tokens, routes))
        print(f"{'with' if routes else 'without':8}routes: pause {paused:.2f} s, all decoded {decoded:.2f} s")


async def _abort(requests: int, tokens: int, routes: RouteFormat | None) -> tuple[float, float]:
    meta = {
        "finish_reason": {"type": "abort"},
        "cached_tokens": 0,
        "output_token_logprobs": [[-1.0, 5, None]] * tokens,
        "weight_versions": [{"version": "0", "start": 0, "end": tokens}],
    }
    if routes:
        experts = np.broadcast_to(np.arange(routes.top_k, dtype="<i4"), (tokens, routes.layers, routes.top_k))
        meta["routed_experts"] = pybase64.b64encode(experts.tobytes()).decode()
    body = json.dumps({"output_ids": [5] * tokens, "meta_info": meta}).encode()
    arrived, aborted = asyncio.Barrier(requests + 1), asyncio.Event()

    async def generate(request: web.Request) -> web.StreamResponse:
        await arrived.wait()
        await aborted.wait()
        await (response := web.StreamResponse()).prepare(request)
        await asyncio.sleep(0)
        for start in range(0, len(body), 1 << 16):  # in pieces, since the mock shares the client's event loop
            await response.write(body[start : start + (1 << 16)])
        return response

    async def abort(_: web.Request) -> web.Response:
        aborted.set()
        return web.json_response({})

    mock = web.Application()
    mock.add_routes([web.post("/generate", generate), web.post("/abort_request", abort)])
    async with TestServer(mock, host="127.0.0.1") as http:
        client, sampling = InferenceClient(RolloutConfig()), SamplingParams(tokens, 1.0, frozenset(), routes)
        client.balancer.set_servers([Endpoint("mock", f"http://127.0.0.1:{http.port}", "", "")])
        client.balancer.resume(0)
        running = asyncio.gather(
            *(client.complete(Generation([5], 0), sampling, Session()) for _ in range(requests))
        )
        await arrived.wait()
        start = time.perf_counter()
        await client.pause()
        paused = time.perf_counter()
        await running
        await client.close()
    return paused - start, time.perf_counter() - start


if __name__ == "__main__":
    app()
