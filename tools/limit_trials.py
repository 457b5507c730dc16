"""The trials of `bench_limits.py`. Each function makes an input, and returns the action to measure."""

import asyncio
import json
import resource
import socket
import struct
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import tokenizers

from megarl.agents.gateway.episodes import Episode, EpisodeStore
from megarl.agents.gateway.server import Gateway
from megarl.agents.gateway.trie import TurnTrie
from megarl.agents.gateway.turns import Turns
from megarl.agents.loops import InfrastructureError
from megarl.agents.sandbox.loop import SandboxLoop
from megarl.agents.sandbox.relay import relaying
from megarl.cli.convert import convert
from megarl.cluster.slurm.sweep import sweep_points
from megarl.config.agent import AgentConfig
from megarl.config.data import CodeConfig, DataConfig, RewardConfig
from megarl.config.files import find_config, read_values
from megarl.config.validation import validate
from megarl.data.dataset import PromptDataset
from megarl.data.files import Prompt
from megarl.data.tokenizer import Tokenizer
from megarl.inference.balancer import Session
from megarl.inference.generation import Generation, SamplingParams
from megarl.models import read_architecture
from megarl.monitor.report.runs import read_runs
from megarl.rewards.code.cases import program_in
from megarl.rewards.code.sandbox import Sandbox
from megarl.rewards.failures import Notices
from megarl.rewards.maths import math_reward
from megarl.rewards.scorer import Scorer
from megarl.rewards.scores import RewardInput
from megarl.rollout.resume import read_samples, write_samples
from megarl.storage.checksums import write_checksums
from megarl.weights.formats.safetensors import read_tensors

CONTEXT = 32_768  # tokens

type Action = Callable[[], object]


def write(name: str, text: str) -> Path:
    Path(name).write_text(text)
    return Path(name)


def config(text: str) -> Action:
    return partial(read_values, write("job.yaml", text), [])


def config_of_files(count: int) -> Action:
    return config("data:\n  train:\n" + "".join(f"  - {n}.jsonl\n" for n in range(count)))


def setting(override: str) -> Action:
    paths = ["model.path=model", "data.train=rows.jsonl", "data.eval=null"]
    return lambda: validate(read_values(find_config("tiny"), [*paths, override])[0]).problems


def sweep(points: int) -> Action:
    return partial(sweep_points, ["run.seed=" + ",".join(map(str, range(points)))])


def dataset(locations: str | dict[str, float]) -> Action:
    return partial(PromptDataset, locations, DataConfig(train="unused"))


def rows(count: int, characters: int = 200, depth: int = 1) -> Action:
    row = f'{{"prompt": "{"a" * characters}", "label": "1", "more": {"[" * depth}{"]" * depth}}}\n'
    return dataset(str(write("rows.jsonl", row * count)))


def row_in(suffix: str, characters: int) -> Action:
    text = "a" * characters
    content = {".csv": f"prompt,label\n{text},1\n", ".json": f'[\n{{\n"prompt": "{text}"\n}}\n]'}[suffix]
    return dataset(str(write(f"rows{suffix}", content)))


def files(count: int) -> Action:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    for number in range(count):
        write(f"{number}.jsonl", json.dumps({"prompt": f"{number}?", "label": "1"}))
    return dataset(".")


def epoch(prompts: int) -> Action:
    small, large = (str(write(name, '{"prompt": "?"}')) for name in ("a.jsonl", "b.jsonl"))
    return dataset({small: 1, large: prompts})


def byte_tokenizer() -> Tokenizer:
    """A tokenizer with a token for each byte, which is the most tokens that a text can make."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.save("tokenizer.json")
    write("chat_template.jinja", "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    tokenizer = Tokenizer(Path(), len(alphabet), DataConfig(train="unused"))
    tokenizer.encode(Prompt(0, "This compiles the template.", {}))
    return tokenizer


def prompt(characters: int) -> Action:
    return partial(byte_tokenizer().encode, Prompt(0, "a " * (characters // 2), {}), CONTEXT)


def request(characters: int = 2, *, stop: list[str] | None = None, **state: int) -> Action:
    """A request to a real gateway, in an episode of this `state`. With no servers it can only refuse."""
    absent: Any = None
    settings, store = AgentConfig(), EpisodeStore()
    turns = Turns(settings, byte_tokenizer(), absent, absent, Notices())
    episode = Episode(SamplingParams(1, 1.0, frozenset()), CONTEXT, 0, Session(), TurnTrie())
    vars(episode).update(state)
    body = json.dumps({"messages": [{"role": "user", "content": "a " * (characters // 2)}], "stop": stop})

    async def post() -> str:
        gateway = Gateway(settings.gateway, "model", store, turns)
        url, headers = await gateway.start(), {"Authorization": f"Bearer {episode.key}"}
        with store.holding(episode, 600):
            async with aiohttp.ClientSession(headers=headers) as session:
                reply = await session.post(f"{url}/chat/completions", data=_pieces(body.encode()))
                text = await reply.text()
        await gateway.close()
        return text

    return lambda: asyncio.run(post())


async def _pieces(body: bytes) -> AsyncIterator[bytes]:
    """A body of no stated length, which the gateway has to read before it can refuse it."""
    for start in range(0, len(body), 1 << 16):
        yield body[start : start + (1 << 16)]


def connections(count: int) -> Action:
    """Connections from one sandbox, through its relay, to a server that greets each."""

    async def connect() -> str:
        held: list[asyncio.StreamWriter] = []

        def greet(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            held.append(writer)
            writer.write(b"!")

        server, served = await asyncio.start_server(greet, "127.0.0.1", 0), 0
        listener = socket.create_server(("127.0.0.1", 0))
        async with relaying(listener, urlsplit(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")):
            for _ in range(count):
                reader, writer = await asyncio.open_connection(*listener.getsockname())
                held.append(writer)
                served += len(await reader.read(1))
        return f"{served} served"

    resource.setrlimit(resource.RLIMIT_NOFILE, (5 * count, 5 * count))
    return lambda: asyncio.run(connect())


def model(**sizes: int) -> Action:
    values = {"model_type": "qwen3_moe", "num_experts_per_tok": 8, "num_key_value_heads": 1}
    sizes = {"num_hidden_layers": 48, "num_attention_heads": 32, "num_experts": 128} | sizes
    widths = ("hidden_size", "moe_intermediate_size", "vocab_size", "max_position_embeddings")
    write("config.json", json.dumps(values | dict.fromkeys(widths, 4096) | {"head_dim": 128} | sizes))
    return lambda: read_architecture(Path()).hf_shapes


def header(length: int) -> Action:
    with Path("model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", length))
        file.truncate(8 + length)
    return partial(read_tensors, Path())


def maths(response: str, label: str = "7") -> Action:
    return partial(math_reward, response, label)


def program(source: str) -> Action:
    sandbox = Sandbox(CodeConfig(seconds=1))
    return lambda: sandbox.run(source, None, "").fault


def reward(statement: str, **limits: Any) -> Action:
    write("reward.py", f"import time\ndef score(response):\n    {statement}\n    return 1")

    async def score() -> str:
        scorer = Scorer(RewardConfig(function="reward.py:score", processes=1, **limits))
        await scorer.start()
        try:
            return (await scorer.score(RewardInput(0, "?", "!"))).status
        finally:
            await scorer.close()

    return lambda: asyncio.run(score())


def sandboxed(command: list[str], setup: list[str] | None = None) -> Action:
    """One episode of a program that never calls the gateway, with its limits lowered to 1 s and 100 MiB."""
    sandbox = {
        "command": command,
        "setup": [setup] if setup else [],
        "stage_timeout": 1.0,
        "options": {"memory_mb": 100},
    }
    agent, data = AgentConfig.model_validate({"sandbox": sandbox, "timeout": 1.0}), DataConfig(train="unused")
    access: Any = partial(nullcontext, SimpleNamespace(key="unused", ran_out=False))
    loop = SandboxLoop(
        agent, data, "http://127.0.0.1:8000/v1", "model", lambda: asyncio.sleep(0, 0), Notices()
    )

    def run() -> str:
        try:
            return str(asyncio.run(loop.run(Prompt(0, "?", {"prompt": "?"}, None), access)))
        except InfrastructureError as error:
            return str(error)

    return run


def unfinished_group(tokens: int) -> Action:
    group = [Generation([1], 0, [100_000] * tokens, [-0.123456789] * tokens, [7] * tokens)] * 64

    def save_and_load() -> None:
        write_samples(Path("group"), group)
        read_samples(Path("group"))

    return save_and_load


def snapshots(count: int) -> Action:
    line = json.dumps({"step": 1, "examples": [], "expert_load": [list(range(1000, 1256))] * 58}) + "\n"
    write("metrics.jsonl", '{"step": 1}\n')
    write("snapshots.jsonl", line * count)
    return partial(read_runs, [Path()])


def checksums(mib: int) -> Action:
    Path("samples").write_bytes(bytes(mib << 20))
    return partial(write_checksums, Path())


# Each limit: how to make an input past it, and a pattern for the refusal.
PAST: dict[str, tuple[Callable[[], Action], str]] = {
    "config: bytes": (lambda: config("#" * (2**20 + 1)), "larger than"),
    "config: values": (lambda: config_of_files(10_000), "10,?000"),
    "config: values, in a full file": (lambda: config("a: [" + "1," * 524_000 + "]"), "10,?000"),
    "config: nesting": (lambda: config("a: " + "[" * 64 + "]" * 64), "nested too deeply"),
    "config: sweep points": (lambda: sweep(1001), "at most 1000"),
    "config: sync.bucket_mb": (lambda: setting("sync.bucket_mb=2049"), "2048"),
    "config: slurm.signal_seconds": (lambda: setting("slurm.signal_seconds=65536"), "65535"),
    "prompts: row in JSONL": (lambda: rows(1, characters=2**26), "at most 67,108,864"),
    "prompts: row in JSON": (lambda: row_in(".json", 2**26), "at most 67,108,864"),
    "prompts: row in CSV": (lambda: row_in(".csv", 2**26), "at most 67,108,864"),
    "prompts: nesting": (lambda: rows(1, depth=65), "64 levels"),
    "prompts: epoch": (lambda: epoch(100_000_000), "100,000,000"),
    "prompts: tokens": (lambda: prompt(CONTEXT), r"has \d+ tokens"),
    "prompts: tokens, in a full row": (lambda: prompt(2**26 - 100), "characters"),
    "model: layers": (lambda: model(num_hidden_layers=1025), "to 1024"),
    "model: heads": (lambda: model(num_attention_heads=4097), "to 4096"),
    "model: experts": (lambda: model(num_experts=4097), "to 4096"),
    "model: header": (lambda: header(100_000_001), "not a safetensors file"),
    "gateway: bytes": (lambda: request(2**23), "request_too_large"),
    "gateway: context": (lambda: request(CONTEXT), "context_length_exceeded"),
    "gateway: context, in a full request": (lambda: request(2**23 - 100), "context_length_exceeded"),
    "gateway: stop strings": (lambda: request(stop=["a"] * 65), "stop"),
    "gateway: stop string": (lambda: request(stop=["a" * 1001]), "stop"),
    "gateway: turns": (lambda: request(requests=256), "agent.max_turns"),
    "gateway: episode's tokens": (lambda: request(size=262_144), "agent.max_tokens"),
    "gateway: connections": (lambda: connections(257), "^256 served"),
    "math: answer": (lambda: maths("\\boxed{" + "0+" * 5000 + "7}"), "^0"),
    "math: spellings": (lambda: maths(" ".join(f"\\boxed{{7.{'0' * n}}}" for n in range(1, 10))), "^0"),
    "math: time": (lambda: maths("\\boxed{9^{9^{9^9}}}"), "^0"),
    "code: time": (lambda: program("while True: pass"), "out of time"),
    "code: memory": (lambda: program("bytearray(1025 << 20)"), "out of memory"),
    "code: output": (lambda: program("print('a' * (16 << 20))"), "too much output"),
    "agent: a stage's time": (lambda: sandboxed(["true"], setup=["sleep", "600"]), "stage_timeout"),
    "agent: memory": (lambda: sandboxed([sys.executable, "-Sc", "bytearray(101 << 20)"]), "MemoryError"),
    "convert: --bucket-mb": (
        lambda: partial(convert, "model", Path("out"), bucket_mb=65537),
        "at most 65536",
    ),
    "reward: time": (lambda: reward("time.sleep(600)", timeout=1.0), "timeout"),
    "reward: memory": (lambda: reward("bytearray(101 << 20)", memory_mb=100), "memory"),
}
# Each kind of input: how to make one of a size, and the usual size.
BELOW: dict[str, tuple[Callable[[int], Action], int]] = {
    "config: files in a list": (config_of_files, 200),
    "config: sweep points": (sweep, 100),
    "prompts: rows": (rows, 10_000),
    "prompts: files": (files, 200),
    "prompts: characters in a JSONL row": (lambda size: rows(1, characters=size), 2_000_000),
    "prompts: characters in a JSON row": (partial(row_in, ".json"), 2_000_000),
    "prompts: characters in a CSV row": (partial(row_in, ".csv"), 2_000_000),
    "prompts: epoch": (epoch, 1_000_000),
    "prompts: tokens": (prompt, 3000),
    "model: layers": (lambda size: model(num_hidden_layers=size, num_experts=16), 48),
    "model: experts": (lambda size: model(num_experts=size, num_hidden_layers=8), 128),
    "gateway: characters, refused at the end": (partial(request, size=262_144), 3000),
    "math: sentences in a response": (lambda size: maths("So $x = {3}$. " * size + "\\boxed{7}"), 5000),
    "math: boxes in a response": (lambda size: maths("It is \\boxed{7}. " * size), 500),
    "math: unclosed boxes": (lambda size: maths("\\boxed{" * size), 2000),
    "code: spaces after a fence": (lambda size: partial(program_in, "```" + " " * size), 40_000),
    "code: unclosed fences": (lambda size: partial(program_in, "a ```python\n" * size), 10_000),
    "checkpoint: tokens of 64 unfinished responses": (unfinished_group, 5000),
    "checkpoint: MiB of saved samples": (checksums, 20),
    "report: snapshots of 58 x 256 experts": (snapshots, 100),
}
