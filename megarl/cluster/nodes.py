"""What each machine offers to Ray, and `megarl node`, which lends a machine to a run for its servers."""

import contextlib
import json
import signal
import socket
import time

from megarl.cluster.allocation import divide_gpus
from megarl.cluster.gpus import visible_gpus
from megarl.cluster.packages import server_packages
from megarl.cluster.raylet import NodeSpec, start_raylet
from megarl.config.schema import Config
from megarl.errors import MegarlError
from megarl.processes.network import address_towards
from megarl.rundir.folder import RunFolder

_POLL_SECONDS = 0.5


class ClusterFile:
    """The file from which server nodes learn Ray's address and key. Only the run's owner can read it.

    Rank 0 removes it when the run ends without an error, which tells the server nodes to exit.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.path = folder.path / "cluster.json"

    def write(self, address: str, key: str) -> None:
        new = self.path.with_suffix(".new")
        new.touch(0o600)
        new.write_text(json.dumps([address, key]))
        new.rename(self.path)

    def read(self) -> list[str] | None:
        with contextlib.suppress(FileNotFoundError):
            return list(json.loads(self.path.read_text()))
        return None

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def learner_node(config: Config, host: str, head: str | None, gpus: list[str], ranks: int) -> NodeSpec:
    """Describe the Ray node of a learner's machine. Ray is offered the GPUs that are for servers."""
    spare = list(divide_gpus(gpus, ranks, colocate=config.cluster.colocate).servers)
    return NodeSpec(host, head, spare, for_servers=bool(spare) or not config.cluster.server_nodes)


def serve_node(config: Config) -> None:
    """Offer this node to the run until the run ends, joining again whenever the run restarts."""
    if not config.cluster.server_nodes:
        raise MegarlError("`megarl node` needs cluster.server_nodes of 1 or more")
    for package in server_packages(config.run.device):
        if problems := package.problems("`megarl node`"):
            raise MegarlError(problems[0])
    folder = RunFolder(config.run.dir)
    signal.signal(signal.SIGUSR1, lambda *_: folder.request_stop())  # as it does for `megarl train`
    file, joined = ClusterFile(folder), False
    deadline = time.monotonic() + config.cluster.timeout
    while (cluster := file.read()) is not None or not joined:
        if cluster is not None and _serve(config, folder, file, cluster):
            joined = True
            deadline = time.monotonic() + config.cluster.timeout
        elif time.monotonic() > deadline:
            raise MegarlError(f"no run announced itself in {file.path} within cluster.timeout")
        time.sleep(_POLL_SECONDS)


def _serve(config: Config, folder: RunFolder, file: ClusterFile, cluster: list[str]) -> bool:
    """Run a Ray node until the cluster changes or ends. Returns False if the file names a dead cluster."""
    address, key = cluster
    head, _, port = address.rpartition(":")
    try:
        socket.create_connection((head, int(port)), timeout=10).close()
    except OSError:
        return False
    spec = NodeSpec(address_towards(head), address, visible_gpus(config.run.device), for_servers=True)
    child, _ = start_raylet(spec, key, folder.logs / f"ray-{socket.gethostname()}-servers.log")
    while file.read() == cluster and child.running(wait=_POLL_SECONDS):
        pass
    child.stop()
    return True
