"""Syncs between separate processes on GPUs. Each test has a twin on a CPU, with `fake_nccl` for NCCL.

This file imports neither Megatron nor SGLang, so that it runs wherever torch sees a GPU.
"""

import importlib.util
import json
import subprocess
import sys
import time
from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed as dist

from megarl.config.sync import SyncConfig
from megarl.errors import ConfigError
from megarl.inference.admin import AdminClient
from megarl.models import read_architecture
from megarl.models.boxes import Box, Shard
from megarl.weights.stored import load_weights
from megarl.weights.sync import sharded
from megarl.weights.sync.link import Link, LinkError
from megarl.weights.sync.weight_sync import WeightSync
from tests.support.gpus import take_gpu
from tests.weights import fake_nccl
from tests.weights.stand_in_server import NEGATED, ROUNDED, StandInSpec, digest
from tests.weights.sync_processes import run_sync

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
MODEL = {
    **{"model_type": "qwen3", "vocab_size": 512, "max_position_embeddings": 256, **SIZES},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": False},
}
SYNCS = {"dense": {}, "delta": {"delta": True}, "broadcast": {"transport": "broadcast"}}

pytestmark = pytest.mark.engines
gpu, slow = pytest.mark.gpu, pytest.mark.slow
on_both_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])


@dataclass(frozen=True)
class Machine:
    """Where the learner and the servers are. On a CPU, `fake_nccl` is their NCCL."""

    device: str
    link: str

    def server(self, gpu=0, fault=None):
        return StandInSpec(self.device, fault, self.fakes_nccl, gpu)

    @property
    def fakes_nccl(self):
        return (self.device, self.link) == ("cpu", "nccl")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(MODEL))
    return folder


class TinyLearner:
    """A rank that holds its share of the rows of every matrix. All ranks know the whole weights."""

    def __init__(self, folder, machine, **sync):
        if machine.fakes_nccl:
            fake_nccl.install()
        if machine.device == "cuda":
            take_gpu(0)
        architecture, self._random = read_architecture(folder), torch.Generator(machine.device).manual_seed(0)
        self.weights = {
            name: torch.empty(shape, dtype=torch.bfloat16, device=machine.device)
            for name, shape in architecture.hf_shapes.items()
        }
        self.shards = [self._share(name, whole) for name, whole in self.weights.items()]
        self.change(1.0)
        config = SyncConfig(**{"link": machine.link, "bucket_mb": 0.05, "timeout": 60.0} | sync)
        paths = {"host": "127.0.0.1", "source": folder, "scratch": folder}
        self.weight_sync = WeightSync(config, architecture, lambda: self.shards, dist.group.WORLD, **paths)

    def change(self, share):
        """Give that share of the elements new values."""
        for weight in self.weights.values():
            chosen = torch.empty(weight.shape, device=weight.device).uniform_(generator=self._random) < share
            weight.copy_(
                torch.where(chosen, torch.empty_like(weight).normal_(generator=self._random), weight)
            )

    def is_held_by(self, endpoint):
        [checksums] = AdminClient(endpoint, 60).weight_checksums()
        dist.barrier()  # no rank begins the next sync while another still asks
        return checksums == {name: digest(x) for name, x in self.weights.items()}

    @staticmethod
    def _share(name, whole):
        if whole.ndim == 1:
            return Shard(Box.whole(name, whole.shape), whole)
        rows = len(whole) // dist.get_world_size()
        first = dist.get_rank() * rows
        box = Box(name, (first, 0), (rows, whole.shape[1]))
        return Shard(box, whole[first : first + rows])


def three_versions(folder, endpoints, machine, sync):
    """Returns the bytes of each sync. The last version differs from the one before in 2% of its elements."""
    learner, sizes = TinyLearner(folder, machine, **sync), []
    for version, share in enumerate((1.0, 1.0, 0.02)):
        learner.change(share)
        assert not learner.is_held_by(endpoints[0])
        result = learner.weight_sync.sync_weights(version, endpoints)
        assert result.failed == {}
        assert all(learner.is_held_by(endpoint) for endpoint in endpoints)
        sizes.append(result.metrics["sync/bytes"])
    learner.weight_sync.close()
    return sizes


def check_three_versions(learners, servers, folder, machine, sync):
    _, dense, last = run_sync(learners, servers, folder, three_versions, machine, SYNCS[sync])[0]
    assert last < 0.1 * dense if sync == "delta" else last == dense


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=slow), pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("sync", SYNCS)
def test_two_ranks_sync_two_servers_over_gloo_on_one_device(folder, device, sync):
    machine = Machine(device, "gloo")
    check_three_versions(2, [machine.server(), machine.server()], folder, machine, sync)


@on_both_devices
@pytest.mark.parametrize("sync", SYNCS)
def test_a_rank_syncs_two_servers_over_nccl(folder, device, sync):
    machine = Machine(device, "nccl")
    check_three_versions(1, [machine.server(gpu=1), machine.server(gpu=1)], folder, machine, sync)


def two_versions_into_other_values(folder, endpoints, sync):
    learner = TinyLearner(folder, Machine("cpu", "gloo"), **sync)
    for version in range(2):
        learner.change(0.02)
        learner.weights[ROUNDED][0] = 1e-9  # float16 cannot hold it
        assert learner.weight_sync.sync_weights(version, endpoints).failed == {}
        held = learner.weights | {
            ROUNDED: learner.weights[ROUNDED].half(),
            NEGATED: -learner.weights[NEGATED],
        }
        assert AdminClient(endpoints[0], 60).weight_checksums() == [{k: digest(x) for k, x in held.items()}]
    learner.weight_sync.close()


@pytest.mark.parametrize("sync", ["delta", "broadcast"])
def test_a_server_may_transform_a_tensor_or_hold_it_in_a_type_of_its_own(folder, sync):
    server = StandInSpec("cpu", "holds_other_values")
    run_sync(1, [server], folder, two_versions_into_other_values, SYNCS[sync])


def sync_servers_apart(folder, endpoints):
    """Returns the bytes of each sync, and the incarnations to which links are left."""
    first, second = endpoints
    learner, sizes = TinyLearner(folder, Machine("cpu", "gloo"), delta=True), []
    restarted = replace(first, incarnation=1)
    syncs = [(0, [first, second]), (1, [first]), (1, [first]), (1, []), (2, [second]), (2, [restarted])]
    for number, (version, servers) in enumerate(syncs):
        if number and version != syncs[number - 1][0]:
            learner.change(0.02)
        result = learner.weight_sync.sync_weights(version, servers)
        assert result.failed == {}
        assert all(learner.is_held_by(server) for server in servers)
        sizes.append(result.metrics["sync/bytes"])
    linked = set(learner.weight_sync._transport._streams)
    learner.weight_sync.close()
    return sizes, linked == {second, restarted}


def test_a_sync_updates_the_servers_that_it_is_given_and_sends_a_delta_only_onto_its_base(folder):
    server = Machine("cpu", "gloo").server()
    [(sizes, only_current_links), _] = run_sync(2, [server, server], folder, sync_servers_apart)
    both, delta, same_version, none, missed_a_sync, restarted = sizes
    assert 0 == none < same_version < delta < 0.1 * missed_a_sync
    assert missed_a_sync == restarted == both / 2
    assert only_current_links


def sync_with_a_fault_on_rank_1(folder, endpoints):
    """Returns the failures, and the servers that this rank has resumed."""

    def fail(stream):
        raise LinkError("seen by rank 1 alone")

    learner, resumed = TinyLearner(folder, Machine("cpu", "gloo")), []
    AdminClient.continue_generation = lambda admin: resumed.append(admin.endpoint.name)
    assert learner.weight_sync.sync_weights(0, endpoints).failed == {}
    if dist.get_rank() == 1:
        sharded._Stream.raise_failure = fail
    failed = learner.weight_sync.sync_weights(1, endpoints).failed
    learner.weight_sync.close()
    return failed, resumed


def test_a_server_stays_paused_after_a_fault_that_rank_0_did_not_see(folder):
    server = Machine("cpu", "gloo").server()
    [(failed, resumed), _] = run_sync(2, [server], folder, sync_with_a_fault_on_rank_1)
    assert failed == {"server-0": "seen by rank 1 alone"}
    assert resumed == ["server-0"]  # by the first sync only


def test_these_tests_import_without_the_packages_that_a_bare_gpu_machine_lacks():
    absent = ["megatron", "msgspec", "omegaconf", "ray", "sglang"]
    modules = "tests.weights.test_gpu_sync, tests.weights.test_wire"
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {modules}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def ask_for_nccl(folder, endpoints):
    TinyLearner(folder, Machine("cpu", "gloo"), link="nccl")


def test_nccl_on_a_cpu_is_refused(folder):
    with pytest.raises(ConfigError, match=r"sync\.link: nccl needs GPUs"):
        run_sync(1, [], folder, ask_for_nccl)


def broadcast_to_itself(folder, endpoints, machine):
    if machine.fakes_nccl:
        fake_nccl.install()
    device = torch.empty(0, device=machine.device).device
    link = Link(dist.HashStore(), 0, 1, kind="nccl", host="127.0.0.1", device=device, timeout=60)
    with link.phase(time.monotonic() + 60):
        link.connect()
        link.wait([link.broadcast(values := torch.arange(5, device=device))])
    link.close()
    return values.tolist(), link.failure


@on_both_devices
def test_an_nccl_link_of_one_rank_connects_broadcasts_and_closes(folder, device):
    assert run_sync(1, [], folder, broadcast_to_itself, Machine(device, "nccl")) == [([0, 1, 2, 3, 4], None)]


def fail_then_take_the_way_out(folder, endpoints, machine, timeout):
    """Sync the first server over NCCL, and then the second over gloo, from the same process."""
    learner, started = TinyLearner(folder, machine, timeout=timeout), time.monotonic()
    failed = learner.weight_sync.sync_weights(0, endpoints[:1]).failed
    seconds = time.monotonic() - started
    learner.weight_sync.close()
    learner = TinyLearner(folder, Machine(machine.device, "gloo"))
    assert learner.weight_sync.sync_weights(0, endpoints[1:]).failed == {}
    assert learner.is_held_by(endpoints[1])
    return failed, seconds


@pytest.mark.parametrize(
    ("device", "fault", "timeout"),
    [
        ("cpu", "never_connects", 2.0),
        pytest.param("cpu", "never_arrives", 2.0, marks=slow),
        pytest.param("cuda", "never_connects", 15.0, marks=gpu),
        pytest.param("cuda", "never_arrives", 15.0, marks=gpu),
        pytest.param("cuda", None, 15.0, marks=gpu, id="cuda-both-ends-on-one-gpu"),  # which NCCL refuses
    ],
)
def test_nccl_that_will_not_connect_fails_in_time_and_names_a_way_out_that_works(
    folder, device, fault, timeout
):
    machine = Machine(device, "nccl")
    servers = [machine.server(fault=fault), machine.server()]
    [(failed, seconds)] = run_sync(1, servers, folder, fail_then_take_the_way_out, machine, timeout)
    assert failed["server-0"].startswith("update")
    assert "set sync.link=gloo" in failed["server-0"]
    assert seconds < 3 * timeout


def lose_a_server(folder, endpoints, machine, sync):
    """The third server is the first one after its restart."""
    faulty, other, restarted = endpoints
    learner = TinyLearner(folder, machine, **sync)
    failed = learner.weight_sync.sync_weights(0, [faulty, other]).failed
    assert learner.is_held_by(other)
    learner.change(1.0)
    assert learner.weight_sync.sync_weights(1, [restarted, other]).failed == {}
    assert learner.is_held_by(restarted)
    assert learner.is_held_by(other)
    learner.weight_sync.close()
    return failed


@on_both_devices
@pytest.mark.parametrize("link", ["nccl", pytest.param("gloo", marks=slow)])
@pytest.mark.parametrize(
    ("fault", "sync"),
    [
        # With this timeout, a rank that waited it out would fail the test.
        pytest.param("dies_in_transfer", {"timeout": 3000.0}, id="dies"),
        pytest.param("dies_in_broadcast", {"timeout": 3000.0, **SYNCS["broadcast"]}, id="dies-broadcast"),
        # NCCL connects in the first broadcast, and only the timeout ends its wait for a peer.
        pytest.param("dies_before_broadcast", {"timeout": 15.0, **SYNCS["broadcast"]}, id="dies-unconnected"),
        pytest.param("freezes_in_transfer", {"timeout": 15.0}, id="freezes", marks=slow),
    ],
)
def test_a_server_that_is_lost_in_a_transfer_fails_alone_and_the_learner_goes_on(
    folder, device, link, fault, sync
):
    machine, uses_real_nccl = Machine(device, link), (device, link) == ("cuda", "nccl")
    servers = [machine.server(int(uses_real_nccl), each) for each in (fault, None, None)]
    for failed in run_sync(1 if uses_real_nccl else 2, servers, folder, lose_a_server, machine, sync):
        assert list(failed) == ["server-0"]


def sync_folders(_, __, folders, endpoint, machine, sync):
    from tests.weights.syncing import generate

    learner, replies = TinyLearner(folders[0], machine, **sync), []
    for version, folder in enumerate(folders):
        load_weights(folder, read_architecture(folder), learner.shards)
        assert learner.weight_sync.sync_weights(version, [endpoint]).failed == {}
        replies.append(generate(endpoint))
    learner.weight_sync.close()
    return replies


@pytest.fixture(scope="module")
def sglang_server(request, shared_model, tmp_path_factory):
    """Gives the device, two models' folders, and the endpoint of a real server for them."""
    if not importlib.util.find_spec("sglang"):
        pytest.skip("needs SGLang")
    if (device := request.param) == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    from megarl.config.rollout import ServersConfig
    from megarl.inference.server import ServerProcess, ServerSpec
    from megarl.weights.sync.flags import server_flags

    folders = [shared_model("qwen3", seed=seed, **SIZES) for seed in (0, 1)]
    args = {"base_gpu_id": 1, "mem_fraction_static": 0.3} if device == "cuda" else {}
    logs, flags = tmp_path_factory.mktemp("logs"), server_flags(SyncConfig())
    spec = ServerSpec(folders[0], device, "bfloat16", ServersConfig(args=args), logs, False, flags)
    server = ServerProcess("server", spec)
    try:
        yield device, folders, server.start()
    finally:
        server.stop()


@pytest.mark.parametrize(
    ("sglang_server", "link"),
    [
        pytest.param("cpu", "gloo", marks=slow),  # test_sync_faults.py rehearses NCCL in a real server
        pytest.param("cuda", "gloo", marks=gpu),
        pytest.param("cuda", "nccl", marks=gpu),
    ],
    indirect=["sglang_server"],
    scope="module",
)
@pytest.mark.parametrize("sync", SYNCS)
def test_a_real_server_gives_transformers_logprobs_after_each_sync(sglang_server, link, sync):
    from tests.weights.syncing import error

    device, folders, endpoint = sglang_server
    args = folders, endpoint, Machine(device, link), SYNCS[sync]
    [replies] = run_sync(1, [], folders[0], sync_folders, *args)
    for reply, folder, other in zip(replies, folders, reversed(folders), strict=True):
        assert error(reply, folder) < 0.3 < error(reply, other)
