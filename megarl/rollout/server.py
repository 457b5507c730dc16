"""Starting, watching and stopping one SGLang server."""

import http.client
import json
import os
import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megarl.config.rollout import ServersConfig
from megarl.errors import MegarlError
from megarl.processes.child import Child
from megarl.processes.network import LOOPBACK, gloo_settings
from megarl.processes.ports import Port
from megarl.records import Endpoint
from megarl.rollout.launch import Launch

_PROBE_SECONDS = 10


@dataclass(frozen=True)
class ServerSpec:
    """What all of a run's servers have in common."""

    model: Path
    device: str
    dtype: str
    servers: ServersConfig
    logs: Path
    routes: bool  # return the routed experts
    sync_flags: list[str] = field(default_factory=list)
    threads: int = 1  # of each rank on a CPU


class Server:
    """The supervisor of one server. The server holds dummy weights until its first sync."""

    def __init__(self, name: str, spec: ServerSpec, host: str = LOOPBACK) -> None:
        self.name, self.spec, self.host = name, spec, host
        self.child: Child | None = None
        self._port: Port | None = None
        self._starts = 0

    def start(self) -> Endpoint:
        """Start it, in place of any earlier incarnation, and wait until it is ready."""
        self.stop()
        self._port = Port(self.host)
        url = f"http://{self.host}:{self._port.number}"
        endpoint = Endpoint(self.name, url, secrets.token_hex(32), secrets.token_hex(32), self._starts)
        self._starts += 1
        spec = self.spec
        launch = Launch(
            str(spec.model), spec.device, spec.servers.tp, self._flags(endpoint, self._port.number)
        )
        settings = launch.environment() | self._environment()
        self.child = Child("megarl.rollout.launch", settings, spec.logs / f"{self.name}.log")
        deadline = time.monotonic() + spec.servers.start_timeout
        while not _is_ready(endpoint):
            if not self.child.running():
                raise MegarlError(f"{self.name} stopped while starting. {self.child.last_words()}")
            if time.monotonic() > deadline:
                limit = f"rollout.servers.start_timeout ({spec.servers.start_timeout:g} s)"
                raise MegarlError(f"{self.name} was not ready within {limit}. {self.child.last_words()}")
            time.sleep(0.2)
        self._endpoint = endpoint
        return endpoint

    def watch(self) -> str | None:
        """Wait until it stops, and say how. None means that it runs, but has hung."""
        assert self.child is not None
        patience = self.spec.servers.hang_timeout
        while self.child.running(wait=min(_PROBE_SECONDS, patience)):
            try:
                _ask(self._endpoint, "/server_info", patience)  # unlike /ready, it needs the scheduler
            except TimeoutError:
                return None
        return f"stopped.\n{self.child.last_words()}"

    def stop(self) -> None:
        if self.child:
            self.child.stop()
        if self._port:
            self._port.release()

    def _flags(self, endpoint: Endpoint, port: int) -> list[str]:
        spec = self.spec
        options = {
            "host": self.host,
            "port": port,
            "api_key": endpoint.api_key,
            "admin_api_key": endpoint.admin_key,
            "dtype": spec.dtype,
            "tp_size": spec.servers.tp,
            "ep_size": spec.servers.ep,
            "load_format": "dummy",
            "skip_tokenizer_init": True,  # requests and replies are token ids
            "skip_server_warmup": spec.device == "cpu",
            "enable_return_routed_experts": spec.routes,
            "log_level_http": "warning",
        }
        return [*_as_flags(options), *spec.sync_flags, *_as_flags(spec.servers.args)]

    def _environment(self) -> dict[str, str]:
        return {
            "SGLANG_HOST_IP": self.host,  # otherwise found by routing to a public DNS address
            **gloo_settings(self.host),
            "HF_HUB_OFFLINE": "1",
            "no_proxy": "*",
            # A server that has crashed would otherwise keep its requests waiting while it gathers dumps.
            "SGLANG_PYSPY_DUMP_BEFORE_CRASH": os.environ.get("SGLANG_PYSPY_DUMP_BEFORE_CRASH", "0"),
            "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": os.environ.get("SGLANG_CUDA_COREDUMP_BEFORE_CRASH", "0"),
            "OMP_NUM_THREADS": str(self.spec.threads),
        }


def _ask(endpoint: Endpoint, route: str, timeout: float) -> int | None:
    """The status of a GET, or None if there is no connection."""
    connection = http.client.HTTPConnection(endpoint.url.removeprefix("http://"), timeout=timeout)
    try:
        connection.request("GET", route, headers={"Authorization": f"Bearer {endpoint.api_key}"})
        return connection.getresponse().status
    except (ConnectionError, http.client.HTTPException):
        return None
    finally:
        connection.close()


def _is_ready(endpoint: Endpoint) -> bool:
    try:
        return _ask(endpoint, "/ready", timeout=5) == 200
    except TimeoutError:
        return False


def _as_flags(options: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        flag = "--" + name.lstrip("-").replace("_", "-")
        if value is True:
            flags.append(flag)
        elif isinstance(value, list):
            flags += [flag, *map(str, value)]
        elif value is not False and value is not None:
            flags += [flag, json.dumps(value) if isinstance(value, dict) else str(value)]
    return flags
