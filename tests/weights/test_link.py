"""The link's settings, its deadline, the order of messages, and the protocol's stored versions."""

import json
import os
import threading
import time
from importlib.metadata import EntryPoints
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from megarl.cluster import nccl
from megarl.cluster.ranks import set_nccl_defaults
from megarl.config.sync import SyncConfig
from megarl.weights.sync import commander, receiver, wire
from megarl.weights.sync.link import Link, LinkError, host_store
from megarl.weights.sync.messages import SyncMessage, decode, encode
from megarl.weights.sync.protocol import NEWEST_PROTOCOL, PROTOCOLS, TraceCommand, TraceReply
from tests.weights import fake_nccl
from tests.weights.stand_in_server import TransposedModel


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.fixture
def nccl_groups(monkeypatch, environment):
    monkeypatch.setattr(dist, "ProcessGroupNCCL", fake_nccl.ProcessGroupNCCL)
    monkeypatch.setattr(fake_nccl.ProcessGroupNCCL, "built", [])
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    return fake_nccl.ProcessGroupNCCL.built


def nccl_variables():
    return {name: value for name, value in os.environ.items() if "NCCL" in name}


def nccl_link(store, rank=0):
    return Link(store, rank, 2, kind="nccl", host="127.0.0.1", device=torch.device("cpu"), timeout=7)


def test_the_link_follows_the_device_unless_it_is_named():
    assert [SyncConfig().link_on(device) for device in ("cpu", "cuda")] == ["gloo", "nccl"]
    assert SyncConfig(link="gloo").link_on("cuda") == "gloo"
    assert SyncConfig(link="nccl").problems_on("cuda") == SyncConfig(link="gloo").problems_on("cpu") == []
    [problem] = SyncConfig(link="nccl").problems_on("cpu")
    assert problem.startswith("sync.link: nccl needs GPUs")


def test_the_learner_sets_nccl_defaults_and_keeps_the_users_values(environment):
    environment["NCCL_CUMEM_ENABLE"] = "1"
    set_nccl_defaults(SyncConfig(timeout=9.5))
    assert nccl_variables() == {
        "NCCL_CUMEM_ENABLE": "1",
        "TORCH_DIST_USE_NCCL2": "0",
        "TORCH_NCCL_NONBLOCKING_TIMEOUT": "10",
    }


@pytest.mark.parametrize("before", [{}, {"TORCH_NCCL_BLOCKING_WAIT": "0"}])
def test_an_nccl_link_does_not_block_and_alone_has_no_watchdog(nccl_groups, environment, before):
    environment.update(before)
    nccl_link(dist.HashStore())
    assert [(group.blocking, group.blocking_wait) for group in nccl_groups] == [(0, "1")]
    assert nccl_variables() == before | {"TORCH_NCCL_NONBLOCKING_TIMEOUT": "7"}


@pytest.mark.parametrize("cause", ["did not end within sync.timeout", "another rank has given up"])
def test_an_nccl_link_is_aborted_under_a_thread_that_is_blocked_behind_it(nccl_groups, cause):
    store, aborted = dist.HashStore(), threading.Event()
    link, peer, late = nccl_link(store), nccl_link(store, 1), "timeout" in cause
    nccl_groups[0].abort = aborted.set
    if not late:
        peer.cancel("out of memory")
        peer.close()
    with link.phase(time.monotonic() + (0 if late else 600)):
        assert aborted.wait(60)  # as a copy on the GPU waits for NCCL's kernel
        with pytest.raises(LinkError, match=cause):
            link.send(torch.zeros(1), 1)


def test_a_server_is_asked_for_the_nccl_back_end_by_a_name_that_torch_has(monkeypatch):
    assert nccl.backend_name() == "nccl-legacy"
    monkeypatch.setattr(nccl, "entry_points", lambda group: EntryPoints())  # as with torch 2.11
    assert nccl.backend_name() == "nccl"


def test_servers_alternate_within_a_round_and_each_keeps_its_own_order():
    def delivery(name, *places):
        return wire.Delivery(
            name, [SyncMessage(*place, 0, 0, "float32", [], [], []) for place in places], None
        )

    ordered = wire._interleaved([delivery("a", (0, 0), (0, 1), (1, 1)), delivery("b", (0, 0), (1, 0))])
    names = [f"{to.link}{message.round}{message.shift}" for message, to in ordered]
    assert names == ["a00", "b00", "a01", "b10", "a11"]


def stored(version):
    """A learner's first command, and a server rank's reply."""
    return json.loads((Path(__file__).parent / f"protocol-{version}.json").read_text())


def answer(command, monkeypatch):
    monkeypatch.setattr(receiver, "_receiver", None)
    store, (_, port) = host_store("127.0.0.1", 30)
    store.set("tensors", encode([("lm_head.weight", "bfloat16", (4, 2))]))
    model = TransposedModel({"lm_head.weight": (4, 2)}, "cpu")
    receiver.loader(model, [(json.dumps(command | {"port": port}), None)])
    return decode(store.get("reply/0"))


@pytest.mark.parametrize(("version", "device"), [(1, "cpu"), (2, "cuda"), (3, "cpu")])
def test_both_ends_speak_each_stored_protocol(version, device, nccl_groups, environment, monkeypatch):
    environment["NCCL_CUMEM_ENABLE"] = "0"
    sample = stored(version)
    reply = answer(sample["command"], monkeypatch) | {"device": device}
    assert {key: reply[key] for key in sample["reply"]} == sample["reply"]

    assert version in (PROTOCOLS[device], NEWEST_PROTOCOL)
    for kind, message in ((TraceCommand, sample["command"]), (TraceReply, sample["reply"])):
        assert kind.__required_keys__ <= message.keys() <= kind.__annotations__.keys()
    learner = SimpleNamespace(device=torch.device(device), link=SyncConfig().link_on(device))
    commander._check_link(learner, [sample["reply"]])


def test_a_server_refuses_a_protocol_that_it_does_not_speak_on_its_device(monkeypatch):
    monkeypatch.setitem(PROTOCOLS, "cpu", 2)  # as on a GPU
    reply = answer(stored(1)["command"], monkeypatch)
    assert reply == {"refusal": "it runs another release of megarl than the learner"}
