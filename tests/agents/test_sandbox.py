"""The sandbox loop under faults, and the bubblewrap provider."""

import asyncio
import json
import socket
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest

from megarl.agents import Exit, rollout
from megarl.agents.sandbox.budget import CreateBudget
from megarl.config.agent import SandboxConfig
from megarl.data.files import Prompt
from megarl.inference.balancer import ServerAffinity
from tests.agents.harness import ids, staged, user

STAGES = ["create", "setup", "agent", "judge", "delete"]
REPLIES = [ids("ok", "<eos>")]


class Faulty:
    """A provider. `faults` has what goes wrong at a stage, for each time that it is reached."""

    def __init__(self, faults, log, requests):
        self.faults, self.log, self.requests = faults, log.append, requests

    async def create(self, name, row, base_url):
        await self._reach("create", name)
        return base_url

    async def run(self, name, command):
        if url := command.environment.get("OPENAI_BASE_URL"):
            headers = {"Authorization": f"Bearer {command.environment['OPENAI_API_KEY']}"}
            async with httpx.AsyncClient(trust_env=False, verify=False, headers=headers) as http:
                for _ in range(self.requests):
                    await http.post(f"{url}/chat/completions", json={"messages": [user("hi")]})
        return await self._reach(command.arguments[0], name) or Exit(0, "noise\n0.5\n", "")

    async def delete(self, name):
        await self._reach("delete", name)
        self.log(("deleted", name))

    async def _reach(self, stage, name):
        self.log((stage, name))
        match self.faults.get(stage) and self.faults[stage].pop(0):
            case "raise":
                raise OSError("out of order")
            case "hang":
                await asyncio.Event().wait()
            case "linger":
                await asyncio.sleep(0.05)
            case "exit":
                return Exit(3, "", "it broke")
            case "babble":
                return Exit(0, "nan", "")


class Log(list):
    def names(self, stage):
        return sorted(name for reached, name in self if reached == stage)


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(rollout, "FIRST_BACKOFF_SECONDS", 0)


def faulty(model, faults, log, seconds=60, requests=1, **agent):
    sandbox = {
        "provider": "tests.agents.test_sandbox:Faulty",
        "options": {"faults": faults, "log": log, "requests": requests},
        "setup": [["setup"]],
        "command": ["agent"],
        "judge": ["judge"],
        "stage_timeout": seconds,
        "creates_per_second": None,
    }
    agent |= {"function": None, "sandbox": sandbox, "retries": 1, "timeout": seconds}
    return staged(model, replies=REPLIES, agent_config=agent, reward={"failure_score": 0.0})


@pytest.mark.parametrize(
    ("stage", "fault", "status", "detail"),
    [
        *((stage, "raise", "infrastructure", "OSError: out of order") for stage in STAGES[:4]),
        *((stage, "hang", "infrastructure", "stage_timeout") for stage in ("create", "setup", "judge")),
        *((stage, "exit", "infrastructure", "status 3: it broke") for stage in ("setup", "judge")),
        ("judge", "babble", "infrastructure", "not a finite number"),
        ("agent", "exit", "error", "status 3: it broke"),
        ("agent", "hang", "timeout", "agent.timeout"),
        ("delete", "raise", "ok", "may be left"),
        ("delete", "hang", "ok", "may be left"),
    ],
)
def test_after_a_failure_at_each_stage_creates_equal_deletes(chat_model, stage, fault, status, detail):
    async def scenario():
        async with faulty(chat_model, {stage: [fault] * 2}, log, 0.4 if fault == "hang" else 60) as each:
            scored, _ = await each.respond()
            assert len(each.sampler.rollout.store) == 0
            return scored.score, " ".join(each.sampler.take_notices())

    log = Log()
    score, notices = asyncio.run(scenario())
    assert (score.status, score.value) == (status, 0.5 if status == "ok" else None)
    assert detail in notices
    assert log.names("create") == log.names("delete")
    assert len(set(log.names("create"))) == (2 if status == "infrastructure" else 1)


@pytest.mark.parametrize("stage", STAGES)
def test_after_a_cancellation_at_each_stage_creates_equal_deletes(chat_model, stage):
    async def scenario():
        async with faulty(chat_model, {stage: ["hang"], "delete": ["linger"]}, log) as each:
            running = asyncio.create_task(each.respond())
            while not log.names(stage):
                await asyncio.sleep(0.001)
            while not running.done():
                running.cancel()
                await asyncio.sleep(0.001)
            assert running.cancelled()
            assert len(each.sampler.rollout.store) == 0

    log = Log()
    asyncio.run(scenario())
    assert log.names("create") == log.names("deleted") != []


def test_a_failure_of_infrastructure_is_tried_again_and_is_never_a_reward(chat_model):
    async def scenario():
        faults = {"judge": ["exit", "exit", "exit"], "agent": [None] * 4 + ["exit"]}
        async with faulty(chat_model, faults, log, concurrency=1) as each:
            prompt = Prompt(0, "hi", {})
            return await each.sampler.finish(
                prompt, 0, each.sampler.begin(prompt, range(3)), ServerAffinity()
            )

    log = Log()
    # The first is left out, the second succeeds afresh, and the third is the agent's own fault.
    assert [(t.reward, t.branch) for t in asyncio.run(scenario()).trajectories] == [(0.5, 0), (0.0, 0)]
    assert [stage for stage, _ in log if stage in ("create", "deleted")] == ["create", "deleted"] * 5


def test_a_program_that_gives_up_for_lack_of_room_is_judged(chat_model):
    async def scenario():
        async with faulty(chat_model, {"agent": ["exit"]}, Log(), max_turns=1, requests=2) as each:
            return (await each.respond()).scored

    scored = asyncio.run(scenario())
    assert (scored.score.value, scored.truncated) == (0.5, True)


def test_the_budget_lets_a_burst_through_and_then_keeps_its_rate():
    now = 0.0
    budget = CreateBudget(SandboxConfig(creates_per_second=3, burst=8), clock=lambda: now)
    assert [asyncio.run(budget.reserve()) for _ in range(20)] == pytest.approx(
        [0] * 8 + [n / 3 for n in range(1, 13)]
    )
    now = 1000.0
    assert [asyncio.run(budget.reserve()) for _ in range(9)] == pytest.approx([0] * 8 + [1 / 3])


AGENT = """
import json, os, socket, sys, urllib.request
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
body = json.dumps({"messages": [{"role": "user", "content": "hi"}]}).encode()
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
seen = {
    "reply": json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"],
    "argument": sys.argv[1],
    "columns": sorted(json.load(sys.stdin)),
    "set up": open("made").read(),
    "sees": [os.path.exists(path) for path in ("/answers", sys.argv[2])] + ["SECRET" in os.environ],
    "reaches": socket.socket().connect_ex(("127.0.0.1", int(sys.argv[3]))) == 0,
}
json.dump(seen, open("seen", "w"))
"""
JUDGE = "import json; a, b = (json.load(open(f)) for f in ('seen', '/answers')); assert a == b, a; print(1)"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "odd $(name) 'x").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def sandboxed(model, timeout=60, **sandbox):
    agent = {"function": None, "sandbox": sandbox, "retries": 0, "timeout": timeout}
    return staged(model, replies=REPLIES, agent_config=agent)


@pytest.mark.needs("bubblewrap")
def test_a_program_gets_its_values_unchanged_and_reaches_only_the_gateway(
    chat_model, tmp_path, temporary, monkeypatch
):
    monkeypatch.setenv("SECRET", "1")
    odd = "--a 'b' \"c\" $(touch x) `y` ;\n\\ {label} é"
    expected = {"reply": "ok", "argument": odd, "columns": ["task"], "set up": odd}
    (answers := tmp_path / "an $wers").write_text(
        json.dumps(expected | {"sees": [False] * 3, "reaches": False})
    )

    async def scenario(port):
        async with sandboxed(
            chat_model,
            setup=[["sh", "-c", 'printf %s "$1" > made', "sh", "{task}"]],
            command=["python", "-Sc", AGENT, "{task}", str(answers), str(port)],
            judge=["python", "-Sc", JUDGE],
            judge_files={"/answers": str(answers)},
        ) as stage:
            return await stage.respond(task=odd, label="hidden")

    with socket.create_server(("127.0.0.1", 0)) as ours:
        scored, [sequence] = asyncio.run(scenario(ours.getsockname()[1]))
    assert (scored.score.value, sequence.text) == (1.0, "ok"), scored.score.detail
    assert not list(temporary.iterdir())


@pytest.mark.parametrize(
    ("command", "status", "detail"),
    [
        (["no-such-program"], "infrastructure", "cannot run 'no-such-program'"),
        (
            ["sh", "-c", 'echo "$OPENAI_API_KEY" >&2; mkdir a; chmod 0 a; exit 4'],
            "error",
            "status 4: (its key)",
        ),
        ([sys.executable, "-Sc", "bytearray(1 << 33)"], "error", "MemoryError"),
        (["sh", "-c", "setsid sleep 987.6 & yes"], "timeout", "agent.timeout"),
    ],
)
@pytest.mark.needs("bubblewrap")
def test_a_program_that_fails_leaves_no_folder_and_no_process(chat_model, temporary, command, status, detail):
    async def scenario():
        async with sandboxed(chat_model, 1 if status == "timeout" else 60, command=command) as stage:
            return (await stage.respond()).scored.score

    score = asyncio.run(scenario())
    assert (score.status, detail in score.detail) == (status, True), score.detail
    assert not list(temporary.iterdir())
    left = [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", "987.6"]]
    assert not [p for p in psutil.wait_procs(left, 10)[1] if Path(f"/proc/{p.pid}/exe").exists()]
