"""Each recipe's servers are placed on a real Ray cluster whose GPUs are only numbers."""

import json
import sys

import pytest

from megarl.cluster.allocation import allocate
from megarl.job.preflight import check_job
from tests.support.recipes import SHAPES, recipe_overrides
from tests.support.runs import Command

pytestmark = pytest.mark.engines


def place(name, overrides):
    """Runs in a process of its own, since Ray reads its settings when it is first imported."""
    import os
    from pathlib import Path

    from megarl.cluster.nodes import learner_node
    from megarl.cluster.raylet import NodeSpec, ray_settings, start_raylet

    job = check_job(name, overrides)
    allocation, gpus = (
        allocate(job.config, job.ranks),
        [str(n) for n in range(job.config.slurm.gpus_per_node)],
    )
    config = check_job(name, [*overrides, f"cluster.server_nodes={allocation.server_nodes}"]).config
    # Learner nodes that have no GPU to spare are all alike, so one stands for them.
    learners = allocation.learner_nodes if allocation.ranks_per_node < len(gpus) else 1
    head, key = None, os.urandom(16).hex()
    os.environ.update(ray_settings("127.0.0.1", key))
    for _ in range(learners):
        spec = learner_node(config, "127.0.0.1", head, gpus, allocation.ranks_per_node)
        _, head = start_raylet(spec, key, Path("ray.log"))

    import ray

    from megarl.cluster.placement import find_places
    from megarl.errors import MegarlError

    @ray.remote(num_cpus=0)
    class Supervisor:
        def where(self):
            return ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"].split(",")

    ray.init(head)
    shared = [node["NodeID"] for node in ray.nodes()]
    for _ in range(allocation.server_nodes):
        start_raylet(NodeSpec("127.0.0.1", head, gpus, True), key, Path("ray.log"))
    actors = [
        [Supervisor.options(**at).remote() for at in parts]
        for parts in find_places(config, shared).servers["server"]
    ]
    servers = [ray.get([actor.where.remote() for actor in parts], timeout=300) for parts in actors]
    learner = [(node, gpu) for node in shared for gpu in gpus[: allocation.ranks_per_node]]
    with pytest.raises(MegarlError) as refusal:
        find_places(check_job(name, [*overrides, "rollout.servers.count=99"]).config, shared)
    why = "would choose the servers' GPUs" if config.cluster.colocate else "give a server the learner's own"
    with pytest.raises(MegarlError, match=why):
        find_places(check_job(name, [*overrides, f"cluster.ray_address={head}"]).config, shared)
    Path("places.json").write_text(json.dumps([learner, servers, str(refusal.value)]))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "qwen3-30b-a3b")) for name in SHAPES]
)
def test_servers_get_gpus_of_their_own_or_if_colocated_the_learners(name, tmp_path):
    overrides = recipe_overrides(name, tmp_path, None)
    with Command(
        [sys.executable, "-m", "tests.cluster.test_placement", name, *overrides], tmp_path / "out"
    ) as run:
        run.succeed()
    learner, servers, refusal = json.loads((tmp_path / "places.json").read_text())
    config = check_job(name, overrides).config
    wanted = config.rollout.servers
    taken = [(node, gpu) for parts in servers for node, gpus in parts for gpu in gpus]
    assert len(set(taken)) == len(taken) == wanted.count * wanted.tp
    assert learner
    assert set(taken) & set(map(tuple, learner)) == (set(taken) if config.cluster.colocate else set())
    assert all(len({node for node, _ in parts}) == wanted.nodes for parts in servers)
    assert f"the rollout servers need {99 * wanted.tp} GPUs" in refusal
    assert f"the learner leaves {len(taken)} " in refusal


if __name__ == "__main__":
    place(sys.argv[1], sys.argv[2:])
