import sys
import threading

import pytest

from megarl.cluster import ray_cluster
from tests.support.needs import ISOLATED
from tests.support.runs import Command

pytestmark = [pytest.mark.engines, pytest.mark.needs("namespaces")]

DRIVER = """
import contextlib, pathlib, signal, sys
from megarl.cluster.ranks import Ranks
from megarl.cluster.ray_cluster import ray_cluster
from megarl.job.preflight import check_job
from megarl.rundir.folder import RunFolder

config, folder = check_job("tiny", sys.argv[1:]).config, RunFolder(pathlib.Path("run"))
folder.logs.mkdir(parents=True)
signal.alarm(180)
with contextlib.ExitStack() as cleanup, ray_cluster(config, Ranks(config), folder, cleanup):
    import ray
    print("connected to", ray.get_runtime_context().gcs_address)
"""


def connect(folder, *overrides, first="", **environment):
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    arguments = [*ISOLATED, sys.executable, "-c", first + DRIVER, *overrides]
    with Command(arguments, folder / "out", **place, **meeting, **environment) as command:
        command.wait()
    return command.output


def test_a_private_cluster_stays_on_loopback_when_ray_was_imported_early(tmp_path):
    assert "connected to 127.0.0.1:" in connect(tmp_path, first="import ray", RAY_AUTH_MODE="disabled")


@pytest.mark.slow
def test_a_cluster_that_is_not_there_is_an_error_within_three_minutes(tmp_path):
    output = connect(tmp_path, "cluster.ray_address=127.0.0.1:6379", first="import ray", RAY_AUTH_TOKEN="any")
    assert "cannot reach Ray at 127.0.0.1:6379: Failed to connect" in output


def test_a_shutdown_that_hangs_does_not_keep_a_finished_run(monkeypatch, capsys):
    monkeypatch.setattr(ray_cluster, "_DISCONNECT_SECONDS", 0.01)
    ray_cluster._disconnect((released := threading.Event()).wait)
    released.set()
    assert "did not shut down" in capsys.readouterr().out
