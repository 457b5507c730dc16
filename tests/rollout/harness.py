"""Real workers, with the real tokenizer and reward, in front of scripted servers and with no Ray."""

import asyncio
import base64
import contextlib
from pathlib import Path

import numpy as np
from aiohttp import web
from aiohttp.test_utils import TestServer

from megarl.job.preflight import check_job
from megarl.records import Endpoint
from megarl.rollout.worker import Worker
from tests.support.runs import ROOT, write_job
from tests.support.servers import requests_in

MODEL = ROOT / "tests/checkpoint/format-1/model"  # one MoE layer, of 4 experts and top-2


def make_job(folder, *overrides):
    """12 prompts, in steps of 4 groups of 3 responses of 6 tokens."""
    return check_job(str(write_job(folder, MODEL)), overrides, inputs=False, learner=False)


class Boxed:
    """A reference that only the store can open, so that a controller that reads a payload fails."""

    def __init__(self, value):
        self._value = value


class MemoryStore:
    def put(self, value):
        return Boxed(value)

    async def get(self, reference):
        return reference._value


class ScriptedServer:
    """A supervisor, and an HTTP server that answers as SGLang does, with digits that the seed decides."""

    def __init__(self):
        self.version = None  # "sending it weights" is setting this
        self.stalls = False  # whether each request gets two tokens and then waits to be aborted
        self.statuses = []  # of the next replies, in place of 200
        self.requests, self.stalled, self.starts = [], 0, 0
        self._aborted, self._ended = asyncio.Event(), asyncio.Queue()
        app = web.Application()
        app.add_routes([web.post("/generate", self._generate), web.post("/abort_request", self._abort)])
        self.http = TestServer(app, host="127.0.0.1")

    async def start(self):
        self.starts, self.version = self.starts + 1, None
        return Endpoint("server-0", f"http://127.0.0.1:{self.http.port}", "", "", self.starts)

    async def watch(self):
        return await self._ended.get()

    async def stop(self):
        self._ended.put_nowait("was killed")

    async def _generate(self, request):
        self.requests.extend(requests := requests_in(body := await request.json()))
        if self.statuses:
            return web.Response(status=self.statuses.pop(0), text="scripted")
        replies = await asyncio.gather(*map(self._reply, requests))
        return web.json_response(replies[0] if requests == [body] else replies)

    async def _reply(self, body):
        params, reason, known = body["sampling_params"], "length", len(body["input_ids"])
        count = params["max_new_tokens"]
        if self.stalls:
            self.stalled += 1
            await self._aborted.wait()
            count, reason = 2, "abort"
        digits = np.random.default_rng(params.get("sampling_seed")).integers(3, 12, 256)
        rows = known + count - 1 - body.get("routed_experts_start_len", 0)
        meta = {
            "finish_reason": {"type": reason},
            "cached_tokens": 0,
            "output_token_logprobs": [[-1.0]] * count,
            "weight_versions": [{"version": str(self.version), "start": 0, "end": count}],
            "routed_experts": base64.b64encode(np.array([[0, 3]] * rows, "<i4").tobytes()).decode(),
        }
        return {"output_ids": digits[known : known + count].tolist(), "meta_info": meta}

    async def _abort(self, _):
        self._aborted.set()
        self._aborted = asyncio.Event()
        return web.json_response({})


@contextlib.asynccontextmanager
async def scripted_server():
    server = ScriptedServer()
    async with server.http, asyncio.timeout(120):
        yield server


def make_worker(job, store):
    return Worker(job.config, job.architecture, Path(job.config.model.path), store, reserve=None)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)
