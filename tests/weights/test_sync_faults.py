"""Two real servers, one of them behind a proxy that injects faults."""

import contextlib
import dataclasses
import http.client
import json
import os
import pickle
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import torch
import torch.distributed as dist

from megarl.errors import MegarlError
from megarl.inference.admin import AdminClient
from megarl.models import read_architecture
from megarl.weights.stored import load_weights
from megarl.weights.sync import wire
from megarl.weights.sync.commander import _NoTensor
from megarl.weights.sync.flags import LOADER
from tests.support.ranks import run_ranks
from tests.weights import fake_nccl
from tests.weights.files import whole_shards
from tests.weights.learners import make_learner
from tests.weights.syncing import error, generate, make_weight_sync, on_leader, overwrite, serving

pytestmark = pytest.mark.engines

UPDATES = {
    "sharded": "update_weights_from_tensor",
    "broadcast": "update_weights_from_distributed",
    "disk": "update_weights_from_disk",
}
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def folders(shared_model):
    return [shared_model("qwen3_moe", seed=seed, num_hidden_layers=2) for seed in (0, 1)]


@pytest.fixture(scope="module")
def servers(folders, tmp_path_factory):
    logs, loaders = tmp_path_factory.mktemp("logs"), {"custom_weight_loader": [LOADER, fake_nccl.LOADER]}
    with (
        serving(folders[0], logs, name="good", args=loaders) as (_, good),
        serving(folders[0], logs, name="bad", tp=2, args=loaders) as bad,
    ):
        yield good, *bad


@contextlib.contextmanager
def proxy(endpoint, route, fault, *, once_serving=True):
    """`fault(forward)` answers `route` as (status, body), by default only after the first sync."""
    armed = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))

            def forward():
                with contextlib.closing(
                    http.client.HTTPConnection(endpoint.url.removeprefix("http://"))
                ) as real:
                    real.request(self.command, self.path, body, dict(self.headers))
                    reply = real.getresponse()
                    content = reply.read()
                    return reply.status, content if content.startswith(b"{") else b"null"

            hit = self.path.startswith(f"/{route}") and (armed.is_set() or not once_serving)
            if self.path == "/continue_generation":
                armed.set()
            with contextlib.suppress(OSError, http.client.HTTPException):
                status, content = fault(forward) if hit else forward()
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield dataclasses.replace(endpoint, url=f"http://127.0.0.1:{server.server_port}", incarnation=99)
        server.shutdown()


def fail_then_recover(folders, scratch, sync, good, faulty, restarted, sabotage=None, revive=None):
    """On each rank: version 0 succeeds, version 1 meets the fault, and is then synced again."""
    learner = make_learner(folders[0], {"ep": 2})
    weight_sync = make_weight_sync(folders[0], learner.shards, scratch, **sync)
    assert weight_sync.sync_weights(0, [good, faulty]).failed == {}
    if not sync.get("delta"):
        load_weights(folders[1], read_architecture(folders[1]), learner.shards())
    with sabotage(faulty) if sabotage else contextlib.nullcontext():
        failure = weight_sync.sync_weights(1, [good, faulty])
    report = {"failure": failure, "good": on_leader(generate, good)}
    if restarted:
        if revive:
            on_leader(revive.resume)
        waiting = on_leader(ThreadPoolExecutor(1).submit, generate, restarted)
        time.sleep(0.5)
        report["recovery"] = weight_sync.sync_weights(1, [restarted])
        report["waiting"] = waiting and waiting.result()
    weight_sync.close()
    return report


def check(reports, folder, reason):
    report = reports[0]
    assert all(other["failure"] == report["failure"] for other in reports)
    assert list(report["failure"].failed) == ["bad"]
    assert reason in report["failure"].failed["bad"]
    assert report["good"]["weight_version"] == "1"
    assert error(report["good"], folder) < 1e-4
    if "recovery" in report:
        assert report["recovery"].failed == {}
        assert report["recovery"].metrics["sync/bytes"] > 0
        # A request that was sent to the failed server got no token before the full sync.
        assert [span["version"] for span in report["waiting"]["weight_versions"]] == ["1"]
        assert error(report["waiting"], folder) < 1e-4


@pytest.mark.parametrize(
    ("transport", "route"),
    [
        *UPDATES.items(),
        ("sharded", "begin_weight_update"),
        ("sharded", "flush_cache"),
        ("disk", "flush_cache"),
    ],
)
def test_a_server_that_refuses_a_phase_serves_nothing_until_a_full_sync(
    servers, folders, tmp_path, transport, route
):
    good, _, bad = servers
    with proxy(bad, route, lambda _: (400, b"no")) as faulty:
        sync = {"transport": transport, "timeout": 20.0}
        reports = run_ranks(2, fail_then_recover, folders, tmp_path, sync, good, faulty, bad)
    check(reports, folders[1], f"{route}: HTTP 400: no")


@pytest.mark.parametrize("transport", UPDATES)
def test_an_update_that_claims_success_is_not_believed(servers, folders, tmp_path, transport):
    good, _, bad = servers

    route = "end_weight_update" if transport == "broadcast" else UPDATES[transport]

    def fault(forward):
        if transport != "broadcast":
            return 200, b"{}"
        reply = forward()  # a broadcast that is not passed on would only time out
        overwrite(bad, 2, {NORM: torch.ones(48)})
        return reply

    with proxy(bad, route, fault) as faulty:
        reports = run_ranks(
            2, fail_then_recover, folders, tmp_path, {"transport": transport}, good, faulty, bad
        )
    reason = (
        "not every rank replied" if transport == "sharded" else "verification: rank 0 has a wrong checksum"
    )
    check(reports, folders[1], reason)


@contextlib.contextmanager
def flip_a_bit_on_the_way(_):
    """Only in what rank 1 sends to the second rank of a server, which `good` does not have."""
    send = wire.Link.send

    def damaged(link, tensor, peer):
        if (dist.get_rank(), peer, tensor.dtype) == (1, 3, torch.uint8):
            tensor[len(tensor) // 2] ^= 1
        return send(link, tensor, peer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire.Link, "send", damaged)
        yield


@contextlib.contextmanager
def change_the_base(endpoint):
    on_leader(overwrite, endpoint, 2, {NORM: torch.ones(48)})
    yield


def test_a_bit_that_flips_on_the_way_fails_the_checksum(servers, folders, tmp_path):
    good, _, bad = servers
    reports = run_ranks(2, fail_then_recover, folders, tmp_path, {}, good, bad, bad, flip_a_bit_on_the_way)
    check(reports, folders[1], "update: rank 1: wrong checksum")


def test_a_delta_onto_other_weights_fails_and_the_next_sync_is_dense(servers, folders, tmp_path):
    good, _, bad = servers
    reports = run_ranks(
        2, fail_then_recover, folders, tmp_path, {"delta": True}, good, bad, bad, change_the_base
    )
    check(reports, folders[0], "had its weights changed since the last update?")


def refusal(folder, scratch, transport, endpoint, layers=2, dtype=torch.float32):
    """On each rank: sync weights of another depth or type than the server's."""
    shards = whole_shards(folder, dtype)
    architecture = read_architecture(folder)
    architecture = dataclasses.replace(architecture, layers=architecture.layers[:layers])
    shards = [shard for shard in shards if shard.box.name in architecture.hf_shapes]
    weight_sync = make_weight_sync(folder, lambda: shards, scratch, architecture, transport=transport)
    with pytest.raises(MegarlError) as caught:
        weight_sync.sync_weights(0, [endpoint])
    weight_sync.close()
    return str(caught.value)


def refused(*args):
    first, second = run_ranks(2, refusal, *args)
    assert first == second
    return first


@pytest.mark.parametrize("transport", UPDATES)
def test_an_uncovered_parameter_stops_every_rank(servers, folders, tmp_path, transport):
    message = refused(folders[0], tmp_path, transport, servers[2], 1)
    assert message.startswith(
        "bad cannot take the learner's weights: none of the learner's tensors fills all of"
    )
    assert "model.layers.1." in message


@pytest.mark.parametrize("transport", UPDATES)
def test_a_tensor_that_the_server_skips_stops_every_rank(servers, shared_model, tmp_path, transport):
    deeper = shared_model("qwen3_moe", num_hidden_layers=3)
    assert re.search(
        r"its model skips .* model\.layers\.2\.", refused(deeper, tmp_path, transport, servers[2], 3)
    )


def test_a_server_that_would_round_the_weights_is_refused(servers, folders, tmp_path):
    message = refused(folders[0], tmp_path, "sharded", servers[2], 2, torch.float64)
    assert "in float32, and the learner in float64" in message


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": "fp8"}, "quantised"),
        ({"dp_size": 2}, "dp_size"),
        ({"custom_weight_loader": []}, "--custom"),
        ({"enable_eplb": True}, "its flag enable_eplb moves experts"),
    ],
)
def test_a_server_with_unfit_flags_is_refused(servers, folders, tmp_path, settings, message):
    def reword(forward):
        return 200, json.dumps(json.loads(forward()[1]) | settings).encode()

    with proxy(servers[2], "server_info", reword, once_serving=False) as unfit:
        assert message in refused(folders[0], tmp_path, "sharded", unfit)


def sync_with_replay(folder, scratch, endpoint, replays_routes):
    shards = whole_shards(folder)
    weight_sync = make_weight_sync(
        folder, lambda: shards, scratch, replays_routes=replays_routes, transport="disk"
    )
    return weight_sync.sync_weights(0, [endpoint]).failed


def test_a_flag_that_spoils_routes_is_refused_only_if_they_are_replayed(servers, folders, tmp_path):
    def reword(forward):
        return 200, json.dumps(json.loads(forward()[1]) | {"enable_hierarchical_cache": True}).encode()

    with proxy(servers[0], "server_info", reword, once_serving=False) as unfit:
        with pytest.raises(MegarlError, match="its flag enable_hierarchical_cache"):
            run_ranks(1, sync_with_replay, folders[0], tmp_path, unfit, True)
        assert run_ranks(1, sync_with_replay, folders[0], tmp_path, unfit, False) == [{}]


def test_a_wrong_key_is_refused_and_not_shown(servers, folders, tmp_path):
    message = refused(folders[0], tmp_path, "disk", dataclasses.replace(servers[2], admin_key="wrong-secret"))
    assert "refuses our key" in message
    assert "wrong-secret" not in message


def give_fake_nccl(endpoint, ranks):
    """The server keeps the environment that SGLang has given it, and with that torch's choice of back end."""
    admin = AdminClient(endpoint, 60)
    admin.end_weight_update(missing_ok=True)
    admin.begin_weight_update()
    admin.update_weights_from_tensor([pickle.dumps([("", _NoTensor())])] * ranks, fake_nccl.LOADER)
    admin.end_weight_update()


def sync_over_fake_nccl(folder, scratch, endpoint, transport, version=fake_nccl.ProcessGroupNCCL.version):
    """On each rank, whose environment asks for torch's other back end. Returns every rank's class."""
    os.environ.update(TORCH_DIST_USE_NCCL2="1", NCCL_CUMEM_ENABLE="0")
    fake_nccl.install()
    fake_nccl.ProcessGroupNCCL.version = version
    shards = whole_shards(folder)
    weight_sync = make_weight_sync(
        folder, lambda: shards, scratch, transport=transport, link="nccl", timeout=30.0
    )
    failed = weight_sync.sync_weights(0, [endpoint]).failed
    [group] = fake_nccl.ProcessGroupNCCL.built
    classes = group.classes()
    dist.barrier()  # before the leader drops the store
    weight_sync.close()
    return failed, classes


def test_both_ends_of_a_sharded_sync_build_one_nccl_back_end(servers, folders, tmp_path):
    give_fake_nccl(servers[2], 2)
    reports = run_ranks(2, sync_over_fake_nccl, folders[1], tmp_path, servers[2], "sharded")
    assert reports == [({}, ["ProcessGroupNCCL"] * 4)] * 2
    assert error(generate(servers[2]), folders[1]) < 1e-4


def test_both_ends_of_a_broadcast_build_one_nccl_back_end(servers, folders, tmp_path):
    """SGLang's own route builds the server's end. The sync stops there, as torch will not register a fake."""
    give_fake_nccl(servers[0], 1)
    [(failed, classes)] = run_ranks(1, sync_over_fake_nccl, folders[0], tmp_path, servers[0], "broadcast")
    assert classes == ["ProcessGroupNCCL"] * 2, failed


def test_a_server_with_another_nccl_is_refused(servers, folders, tmp_path):
    give_fake_nccl(servers[0], 1)
    expected = r"it has ProcessGroupNCCL with NCCL 2\.30\.7, and the learner .* 2\.28\.9.*sync\.link=gloo"
    with pytest.raises(MegarlError, match=expected):
        run_ranks(1, sync_over_fake_nccl, folders[0], tmp_path, servers[0], "sharded", (2, 28, 9))


def sync_in_strict_order(folders, scratch, endpoints):
    """On each rank. Returns the failures of two syncs, and how many threads have used the rank's links."""
    dist.ProcessGroupGloo = fake_nccl.InOrderGloo
    shards, failures = whole_shards(folders[0]), []
    weight_sync = make_weight_sync(folders[0], lambda: shards, scratch, bucket_mb=0.01, timeout=30.0)
    for version, folder in enumerate(folders):
        load_weights(folder, read_architecture(folder), shards)
        failures.append(weight_sync.sync_weights(version, endpoints).failed)
    weight_sync.close()
    return failures, len(fake_nccl.InOrderGloo.callers)


def test_three_ranks_sync_two_servers_over_links_that_complete_in_the_order_issued(
    servers, folders, tmp_path
):
    good, _, bad = servers
    assert run_ranks(3, sync_in_strict_order, folders, tmp_path, [good, bad]) == [([{}, {}], 1)] * 3
    for endpoint in (good, bad):
        assert error(generate(endpoint), folders[1]) < 1e-4


def sync_over_a_link_that_blocks(folder, scratch, endpoint, transport, method, rank, timeout):
    """On each rank: the seconds until the error, and its message. The link blocks on `rank` alone."""
    if dist.get_rank() == rank:
        setattr(wire.Link, method, lambda *_, **__: threading.Event().wait())
    shards = whole_shards(folder)
    weight_sync = make_weight_sync(folder, lambda: shards, scratch, transport=transport, timeout=timeout)
    started = time.monotonic()
    with pytest.raises(MegarlError) as caught:
        weight_sync.sync_weights(0, [endpoint])
    weight_sync.close()
    return time.monotonic() - started, str(caught.value)


@pytest.mark.parametrize(
    ("transport", "method", "rank"),
    [
        ("sharded", "__init__", 1),
        pytest.param("sharded", "send", 0, marks=pytest.mark.slow),
        pytest.param("broadcast", "broadcast", 0, marks=pytest.mark.slow),
    ],
)
def test_a_link_that_blocks_for_ever_is_an_error_within_three_timeouts(
    servers, folders, tmp_path, transport, method, rank
):
    timeout = 6.0
    args = folders[0], tmp_path, servers[0], transport, method, rank, timeout
    for seconds, message in run_ranks(2, sync_over_a_link_that_blocks, *args, timeout=60):
        assert seconds < 3 * timeout
        assert "a call on the link has blocked for twice sync.timeout (12 s)" in message


def last_rank(server):
    children = psutil.Process(server.child.guardian_pid).children(recursive=True)
    return next(
        child for child in children if "scheduler" in (title := " ".join(child.cmdline())) and "TP1" in title
    )


class Resumer:
    """`psutil.Process` cannot be sent to another process."""

    def __init__(self, pid):
        self.pid = pid

    def resume(self):
        psutil.Process(self.pid).resume()


def test_a_rank_that_hangs_in_mid_update_is_named_with_the_phase(servers, folders, tmp_path):
    good, server, bad = servers
    rank = last_rank(server)

    def freeze(forward):
        rank.suspend()
        return forward()

    with proxy(bad, UPDATES["sharded"], freeze) as faulty:
        args = folders, tmp_path, {"timeout": 10.0}, good, faulty, bad, None, Resumer(rank.pid)
        reports = run_ranks(2, fail_then_recover, *args)
    check(reports, folders[1], "update_weights_from_tensor: no answer within sync.timeout (10 s)")


def test_a_server_that_stalls_and_is_killed_in_mid_update_fails_alone(servers, folders, tmp_path):
    """Last, since it uses up the server. With this timeout, a rank that waited it out would fail the test."""
    good, server, bad = servers

    def kill(forward):
        last_rank(server).suspend()
        reply = ThreadPoolExecutor(1).submit(forward)
        time.sleep(1)  # for the transfer to stall
        server.stop()
        return reply.result()

    with proxy(bad, UPDATES["sharded"], kill) as faulty:
        reports = run_ranks(2, fail_then_recover, folders, tmp_path, {"timeout": 3000.0}, good, faulty, None)
    check(reports, folders[1], "update_weights_from_tensor")
