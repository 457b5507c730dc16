"""The whole loop gives transformers' weights, whatever the layout and however it is launched."""

import contextlib

import pytest

from tests.end_to_end import oracle
from tests.support.runs import (
    MEGARL,
    ROOT,
    TORCHRUN,
    Command,
    read_lines,
    read_samples,
    torchrun,
    train,
    write_job,
)

pytestmark = pytest.mark.engines

# With so large an epsilon a step is proportional to the gradient, so a wrong scale shows.
ADAM = {"lr": 0.5, "eps": 1.0}


@pytest.fixture
def job(tmp_path, moe_model):
    return write_job(
        tmp_path,
        moe_model,
        rollout={"temperature": 0.7},
        algorithm={"entropy_coef": 0.05},
        learner={"max_tokens_per_microbatch": 40},
        optimizer=ADAM | {"clip_grad": 100.0},
    )


def assert_parity(job, model, **more):
    run = job.parent / "run"
    metrics, samples = read_lines(run / "metrics.jsonl"), read_samples(run)
    expected, norms = oracle.train(
        model, samples, temperature=0.7, entropy_coef=0.05, clip_grad=100.0, **ADAM, **more
    )
    assert [line["step"] for line in metrics] == [1, 2]
    assert [line["train/grad_norm"] for line in metrics] == pytest.approx(norms, rel=1e-4)
    assert max(line["train/logprob_gap_max"] for line in metrics) < 1e-4
    assert all(line["rollout/staleness_max"] == 0 and line["sync/bytes"] > 0 for line in metrics)
    assert all(len(sample["routes"]) == len(sample["tokens"]) - 1 for step in samples for sample in step)
    moved = oracle.difference(expected, oracle.load(model))
    assert moved > 0.02
    assert oracle.difference(expected, oracle.load(run / "hf")) < 1e-4 * moved


@pytest.mark.slow  # the tests of agents and of formats compare one rank with transformers too
def test_one_rank_under_plain_torchrun(job, moe_model):
    with torchrun(job) as command:
        command.succeed()
    assert_parity(job, moe_model)


@pytest.mark.parametrize(
    "overrides",
    [
        "parallel.tp=2 parallel.pp=2 rollout.servers.tp=2 rollout.workers=2",
        pytest.param("parallel.tp=2", marks=pytest.mark.slow),
        pytest.param("parallel.pp=2", marks=pytest.mark.slow),
        pytest.param("parallel.ep=2", marks=pytest.mark.slow),  # the test of exact resuming has it too
        pytest.param("cluster.learner_ranks=2 rollout.servers.count=2", marks=pytest.mark.slow),
        pytest.param("parallel.tp=2 parallel.pp=2 parallel.ep=2", marks=pytest.mark.slow),
    ],
)
def test_parallel_layouts(job, moe_model, overrides):
    train(job, *overrides.split())
    assert_parity(job, moe_model)


@pytest.mark.slow
def test_data_parallel_ranks_on_two_nodes_with_the_server_on_a_third(job, moe_model, tmp_path):
    arguments = [job, "cluster.server_nodes=1", "cluster.learner_ranks=2"]
    meeting = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-conf",
        "store_type=file",
        "--rdzv-endpoint",
        tmp_path / "agents",
    ]
    learner = [
        TORCHRUN,
        "--nnodes",
        2,
        "--local-addr",
        "127.0.0.1",
        *meeting,
        ROOT / "megarl/train.py",
        *arguments,
    ]
    files = {"MEGARL_RENDEZVOUS": str(tmp_path / "ranks"), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Command(learner, tmp_path / f"node{n}.txt", **files)) for n in range(2)]
        servers = stack.enter_context(Command([MEGARL, "node", *arguments], tmp_path / "servers.txt"))
        nodes[0].until(lambda: servers.find("megarl.inference.launch"), every=0.5)
        assert (tmp_path / "run/cluster.json").stat().st_mode & 0o777 == 0o600
        assert all(node.find("raylet/raylet") and not node.find("megarl.inference.launch") for node in nodes)
        for command in (*nodes, servers):
            command.succeed()
    assert nodes[0].listening == {"127.0.0.1"}
    assert_parity(job, moe_model)
