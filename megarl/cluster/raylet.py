"""Starting one node of a run's private Ray cluster, in a child process that runs this module.

`ray start` would leave daemons behind, and would start services that contact the outside. Here the node
ends with the process that started it, and has only what actors need.
"""

import dataclasses
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megarl.errors import MegarlError
from megarl.processes.child import Child, log_tail
from megarl.processes.network import LOOPBACK
from megarl.processes.startup import hidden_packages
from megarl.storage.atomic import write_atomically

SERVER_NODE = "megarl_server_node"  # a Ray resource that only the nodes meant for servers have
# By default Ray's workers lower their own priority by 15, and the servers that they start inherit that. On a
# busy machine generation would starve. Only root could raise it again, so it must never be lowered.
SAME_PRIORITY = {"RAY_worker_niceness": "0"}
_VARIABLE = "MEGARL_RAYLET"
_START_SECONDS = 180
# Ray's own deadlines at start-up are 15 to 30 s, which a node that imports from a busy file system misses.
_TRIES = 3


@dataclasses.dataclass(frozen=True)
class NodeSpec:
    """Where a Ray node listens, and what it offers."""

    host: str
    head: str | None  # the head's address, or None to be the head
    gpus: list[str]  # as CUDA_VISIBLE_DEVICES names them
    for_servers: bool  # whether SGLang servers may be placed on it


def ray_settings(host: str, key: str) -> dict[str, str]:
    """The environment of every process in a private cluster. Ray reads some of it when it is imported."""
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": key,
        "RAY_USAGE_STATS_ENABLED": "0",
        **SAME_PRIORITY,
        # Despite its name this works on Linux. Otherwise Ray replaces 127.0.0.1 with the address of
        # the route to a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if host == LOOPBACK else "1",
    }


def start_raylet(spec: NodeSpec, key: str, log: Path) -> tuple[Child, str]:
    """Start a node and wait until it is up. Returns its process and the address of the cluster's head."""
    settings = {
        _VARIABLE: json.dumps(dataclasses.asdict(spec)),
        "CUDA_VISIBLE_DEVICES": ",".join(spec.gpus),
        **ray_settings(spec.host, key),
    }
    for attempt in range(1, _TRIES + 1):
        child = Child(__name__, settings, log)
        if address := _await_address(child):
            return child, address
        child.stop()
        with log.open("a") as file:
            print(f"megarl: Ray did not start (try {attempt} of {_TRIES})", file=file)
    raise MegarlError(f"Ray did not start in {_TRIES} tries. {log_tail(log)}")


def _await_address(child: Child) -> str | None:
    """Wait for the node to write the head's address. Returns None if it ends first or takes too long."""
    address, deadline = child.scratch / "address", time.monotonic() + _START_SECONDS
    while not address.exists():
        if not child.running(wait=0.02) or time.monotonic() > deadline:
            return None
    return address.read_text()


def _without_dashboard_agent(start_process: Callable[..., Any]) -> Callable[..., Any]:
    """Give the raylet an idle process in place of its dashboard agent, which no setting turns off.

    The agent gathers metrics that nothing reads, opens three ports, and takes a second to start, which the
    raylet waits for. Ray's own mark for a service that is not running is the port -1.
    """
    absent = [
        '--dashboard_agent_command=/bin/sh -c "exec sleep infinity"',  # the raylet ends if its agent does
        "--metrics-agent-port=-1",
        "--metrics_export_port=-1",
        "--dashboard_agent_listen_port=-1",
    ]

    def start(command: list[str], kind: str, **options: Any) -> Any:
        return start_process([*command, *absent] if kind == "raylet" else command, kind, **options)

    return start


def _main(spec: NodeSpec) -> None:
    """Run the node until one of its processes dies."""
    # `ray start` refuses to join a cluster on loopback, so this uses the class behind that command.
    from ray._private import services
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class LocalNode(Node):
        def start_api_server(self, **_: object) -> None:
            """Skip the API server: even with usage statistics off, it probes cloud metadata addresses."""

    services.start_ray_process = _without_dashboard_agent(services.start_ray_process)
    scratch = Path(tempfile.gettempdir())
    quiet = {
        "enable_worker_prestart": False,
        "enable_metrics_collection": False,
        "task_events_report_interval_ms": 0,
        "memory_monitor_refresh_ms": 0,  # or Ray kills the controller when the learner fills memory
    }
    parameters = RayParams(
        node_ip_address=spec.host,
        gcs_address=spec.head,
        num_cpus=len(os.sched_getaffinity(0)),
        num_gpus=len(spec.gpus),
        resources={SERVER_NODE: 1} if spec.for_servers else {},
        temp_dir=str(scratch),
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        log_to_stderr=True,
        _system_config=None if spec.head else quiet,
    )
    with hidden_packages("aiohttp"):  # Ray would import it only to see whether a dashboard could run
        node = LocalNode(parameters, head=spec.head is None, shutdown_at_exit=False, spawn_reaper=False)
    write_atomically(scratch / "address", node.gcs_address.encode())
    while not (dead := node.dead_processes()):
        time.sleep(0.2)
    for name, process in dead:
        print(f"megarl: Ray's {name} ended with code {process.returncode}", flush=True)


if __name__ == "__main__":
    _main(NodeSpec(**json.loads(os.environ.pop(_VARIABLE))))
