"""Each transport, from real Megatron ranks into a real SGLang server."""

import shutil
from dataclasses import dataclass

import pytest
import torch

from megarl.models import read_architecture
from megarl.records import Endpoint
from megarl.weights.stored import load_weights
from tests.support.models import FAMILIES, family_of
from tests.support.ranks import run_ranks
from tests.weights.files import editing, tensors_in
from tests.weights.learners import make_learner
from tests.weights.syncing import (
    error,
    fill_with_nan,
    generate,
    make_weight_sync,
    on_leader,
    serving,
    start_request,
)

pytestmark = pytest.mark.engines

TINY, WHOLE = 0.002, 64.0  # MiB
LONG = 4000  # tokens; far more than a server generates before it is paused


def case(family, sync):
    name = "-".join(
        [family, sync.dtype, *(f"{key}{value}" for key, value in (sync.server | sync.model).items())]
    )
    values = (family, sync.model, sync.learner, sync.server, sync.dtype)
    return pytest.param(values, id=name, marks=[pytest.mark.slow] * (not sync.quick))


CASES = [case(name, sync) for name, family in FAMILIES.items() for sync in family.syncs]


@dataclass(frozen=True)
class Setup:
    versions: list  # folders: a model, another, and that one with 2% of its elements changed
    parallel: dict
    dtype: str
    endpoint: Endpoint
    server_ranks: int


@pytest.fixture(scope="module", params=CASES)
def setup(request, shared_model, tmp_path_factory):
    family, options, parallel, server, dtype = request.param
    work = tmp_path_factory.mktemp("sync")
    options = options | {"max_position_embeddings": 2 * LONG}
    first, second = (shared_model(family, seed=seed, **options) for seed in (0, 1))
    with editing(third := shutil.copytree(second, work / "third")) as tensors:
        generator = torch.Generator().manual_seed(0)
        for x in filter(torch.is_floating_point, tensors.values()):
            x += 0.1 * (torch.rand(x.shape, generator=generator) < 0.02)
    with serving(first, work, dtype=dtype, **server) as (_, endpoint):
        yield Setup([first, second, third], parallel, dtype, endpoint, server["tp"])


def sync_versions(setup, scratch, sync):
    """On each rank. Returns each sync's result, the reply after it, and the requests that were in flight."""
    first, endpoint = setup.versions[0], setup.endpoint
    learner = make_learner(first, setup.parallel, setup.dtype)
    weight_sync = make_weight_sync(first, learner.shards, scratch, **sync)
    results, replies, running = [], [], []

    for version, folder in enumerate(setup.versions):
        load_weights(folder, read_architecture(folder), learner.shards())
        if version == 1:
            running = [on_leader(start_request, endpoint, LONG) for _ in range(3)]
        elif version == 0 or not sync.get("delta"):
            on_leader(fill_with_nan, endpoint, setup.server_ranks, first)
        results.append(weight_sync.sync_weights(version, [endpoint]))
        assert not results[-1].failed
        replies.append(on_leader(generate, endpoint))
    weight_sync.close()
    return results, replies, [finish() for finish in running if finish]


SYNCS = [
    {"transport": "sharded", "bucket_mb": TINY},
    pytest.param({"transport": "sharded", "bucket_mb": WHOLE}, marks=pytest.mark.slow),
    {"transport": "sharded", "bucket_mb": 0.02, "delta": True},
    {"transport": "broadcast", "bucket_mb": TINY},
    pytest.param({"transport": "broadcast", "bucket_mb": WHOLE}, marks=pytest.mark.slow),
    {"transport": "disk", "bucket_mb": TINY},
    pytest.param({"transport": "disk", "bucket_mb": WHOLE}, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("sync", SYNCS, ids=lambda sync: "-".join(map(str, sync.values())))
def test_one_sync_gives_transformers_logprobs_over_nan_and_with_requests_in_flight(setup, sync, tmp_path):
    outcomes = run_ranks(4, sync_versions, setup, tmp_path, sync)
    results, replies, interrupted = outcomes[0]
    assert all(theirs == results for theirs, _, _ in outcomes)
    tolerance = 1e-4 if setup.dtype == "float32" else 0.3
    for version, (folder, reply) in enumerate(zip(setup.versions, replies, strict=True)):
        assert reply["weight_version"] == str(version)
        assert error(reply, folder) < tolerance
    assert error(replies[1], setup.versions[0]) > tolerance

    assert [reply["finish_reason"]["type"] for reply in interrupted] == ["abort"] * 3
    assert {span["version"] for reply in interrupted for span in reply["weight_versions"]} == {"0"}
    assert not list(tmp_path.iterdir())

    itemsize = getattr(torch, setup.dtype).itemsize
    whole = sum(
        x.numel() * itemsize
        for x in family_of(setup.versions[0]).trained(tensors_in(setup.versions[0])).values()
    )
    dense, last = (result.metrics["sync/bytes"] for result in results[1:])
    if sync.get("delta"):
        assert last < 0.1 * dense
    elif sync["transport"] == "sharded":
        # Each of a server's ranks holds all of an indexer or a compressor, which are much of a tiny model.
        indexed = any(".indexer." in name for name in tensors_in(setup.versions[0]))
        assert whole <= dense == last < (1.8 if indexed else 1.25) * whole
    else:
        assert dense == last >= setup.server_ranks * whole
