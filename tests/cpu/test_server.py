"""Real CPU servers against transformers, with uneven requests in one batch and prefixes in the cache."""

import base64
import re
from pathlib import Path

import numpy as np
import psutil
import pytest

from megarl.records import Trajectory
from tests.support.models import make_model
from tests.support.ranks import run_ranks
from tests.support.reference import Reference
from tests.support.servers import post
from tests.weights.learners import make_learner
from tests.weights.syncing import make_weight_sync, serving

pytestmark = pytest.mark.engines

PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}


def generate(endpoint, prompts, **body):
    sampling = [
        {"max_new_tokens": 3 + i, "temperature": 0.7, "sampling_seed": i, "ignore_eos": True}
        for i in range(len(prompts))
    ]
    asked = {"return_logprob": True, "return_routed_experts": True} | body
    return post(endpoint, "generate", input_ids=prompts, sampling_params=sampling, **asked)


def check_against_transformers(endpoint, folder, **body):
    """Two rounds of requests. The second goes on from the first's cache, but for one that is new."""
    reference, random = Reference(folder), np.random.default_rng(len(str(body)))
    first = [random.integers(2, 100, length).tolist() for length in (1, 90, 7, 30)]
    second = [prompt + [5] * n for prompt, n in zip(first, (9, 1, 40, 2), strict=True)] + [first[1], [9, 8]]
    for prompts in (first, second):
        replies = generate(endpoint, prompts, **body)
        for prompt, reply in zip(prompts, replies, strict=True):
            meta, tokens = reply["meta_info"], np.array(prompt + reply["output_ids"])
            sequence = Trajectory(tokens, *[None] * 4, "", False, 0.0)
            logprobs, _, routers = reference.forward(sequence, 0.7)
            served = [logprob for logprob, *_ in meta["output_token_logprobs"]]
            np.testing.assert_allclose(served, logprobs.detach()[len(prompt) - 1 :], atol=1e-4)
            routes = np.frombuffer(base64.b64decode(meta["routed_experts"]), "<i4")
            routes = routes.reshape(len(tokens) - 1, -1, 2)[:, -len(routers) :]
            expected = np.stack([choice for _, choice in routers], axis=1)
            np.testing.assert_array_equal(np.sort(routes), np.sort(expected))
    return [reply["meta_info"] for reply in replies]


def test_uneven_requests_with_cached_prefixes_match_transformers(moe_server, moe_model):
    replies = check_against_transformers(moe_server, moe_model)
    assert replies[1]["cached_tokens"] >= 90


def sync_once(folder, endpoint, scratch):
    weight_sync = make_weight_sync(folder, make_learner(folder, {}, "float32").shards, scratch)
    assert not weight_sync.sync_weights(0, [endpoint]).failed
    weight_sync.close()


def dp_case(family, model, ep, *, slow=True, tp=2, **args):
    name = "-".join([family, f"tp{tp}", f"ep{ep}", *args])
    servers = {"tp": tp, "ep": ep, "args": {"attn_dp_size": 2} | args}
    return pytest.param((family, model, servers), id=name, marks=[pytest.mark.slow] * slow)


DP_CASES = [
    dp_case("deepseek_v3", PLAIN_ROPE, 2, slow=False, enable_dp_lm_head=True),
    dp_case("qwen3_moe", {}, 1),
    dp_case("qwen3_moe", {}, 4, tp=4),
]


@pytest.fixture(scope="module", params=DP_CASES)
def dp_server(request, tmp_path_factory):
    """A server with two groups of DP attention, filled by a `sharded` sync."""
    family, options, servers = request.param
    work = tmp_path_factory.mktemp("dp")
    folder = make_model(family, work / "model", num_hidden_layers=2, **options)
    with serving(folder, work, routes=True, **servers) as (process, endpoint):
        run_ranks(1, sync_once, folder, endpoint, work)
        yield process, endpoint, folder


def test_dp_attention_matches_transformers_with_both_groups_busy_or_one_idle(dp_server):
    _, endpoint, folder = dp_server
    assert {reply["dp_rank"] for reply in check_against_transformers(endpoint, folder)} == {0, 1}
    assert {reply["dp_rank"] for reply in check_against_transformers(endpoint, folder, routed_dp_rank=1)} == {
        1
    }


def test_dp_attention_listens_on_loopback_and_on_ports_that_are_reserved(dp_server):
    process, _, _ = dp_server
    family = psutil.Process(process.child.guardian_pid).children(recursive=True)
    listening = {c.laddr for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
    assert {address.ip for address in listening} == {"127.0.0.1"}
    # The kernel chose the ephemeral ones as they were bound.
    ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    fixed = {address.port for address in listening if address.port < ephemeral}
    locks = re.findall(r"@megarl-port-(\d+)", Path("/proc/net/unix").read_text())
    assert len(fixed) > 3
    assert fixed <= set(map(int, locks))
