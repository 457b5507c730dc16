"""Unmodified clients and frameworks, from an environment of their own, against the gateway."""

import asyncio
import json
import shutil
import sys
from pathlib import Path

import pytest

from megarl.agents.gateway.apis.anthropic import MessagesExchange
from megarl.agents.gateway.apis.chat import ChatExchange
from megarl.agents.gateway.apis.responses import ResponsesExchange
from megarl.agents.gateway.protocol import ApiError
from megarl.agents.sandbox.loop import client_variables
from tests.agents.harness import ids, played, sampled, trained, user
from tests.support.family import edit_config

pytestmark = pytest.mark.engines

PYTHON = Path(sys.prefix) / "frameworks/bin/python"
PROGRAM = Path(__file__).with_name("frameworks") / "agents_as_written.py"
CALL = ids(
    "<think>hm</think>\n", "<tool_call>", '{"name":"add", "arguments":{"a":1}}', "</tool_call>", "<eos>"
)
OTHER_CALL = [*CALL[:-2], *ids(" "), *CALL[-2:]]
OK, TOTAL = ids("ok", "<eos>"), ids('{"total":2}', "<eos>")
# The policy misses smolagents' `tool_choice`, and so answers again after the gateway's `{"name": "`.
FINAL = ids('final_answer", "arguments":{"answer":"ok"}}', "</tool_call>", "<eos>")


@pytest.fixture(scope="module")
def roomy_model(chat_model, tmp_path_factory):
    model = shutil.copytree(chat_model, tmp_path_factory.mktemp("roomy") / "model")
    edit_config(model, lambda values: values | {"max_position_embeddings": 32768})
    return model


def episode(model, name, replies, *arguments):
    async def agent(client):
        variables = client_variables(str(client.base_url).rstrip("/"), client.api_key, "policy")
        process = await asyncio.create_subprocess_exec(
            PYTHON, PROGRAM, name, *arguments, env=variables, stderr=asyncio.subprocess.PIPE
        )
        _, errors = await process.communicate()
        assert process.returncode == 0, errors.decode()
        return 1.0

    sequences, requests = played(model, agent, replies=replies)
    assert trained(sequences) == sampled(requests)
    return sequences


@pytest.mark.parametrize(
    ("name", "api"),
    [("chat", ChatExchange), ("responses", ResponsesExchange), ("messages", MessagesExchange)],
)
def test_replies_events_and_errors_fit_the_clients_types_and_no_turn_forks(roomy_model, name, api):
    body = {"input": "hi"} if name == "responses" else {"messages": [user("hi")]}
    event = api(json.dumps(body).encode(), "policy", {}).error_event(ApiError(500, "server_error", "no"))
    sequences = episode(roomy_model, name, [CALL, OK, OTHER_CALL, OK], json.dumps(event))
    assert [s.tokens[s.loss_mask].tolist() for s in sequences] == [CALL + OK, OTHER_CALL + OK]


@pytest.mark.parametrize(
    ("name", "replies", "expected"),
    [
        ("agents_sdk", [CALL, OK, TOTAL], [CALL + OK, TOTAL]),
        ("langchain", [CALL, OK, TOTAL], [CALL + OK, TOTAL]),
        ("smolagents", [CALL, OK, FINAL], [CALL, OK, FINAL]),  # it rewrites the policy's earlier turns
    ],
)
def test_a_framework_finishes_an_episode_at_its_defaults(roomy_model, name, replies, expected):
    assert [s.tokens[s.loss_mask].tolist() for s in episode(roomy_model, name, replies)] == expected
