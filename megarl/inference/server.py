"""Starting, watching and stopping one SGLang server."""

import json
import os
import secrets
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from megarl.cluster.gpus import local_gpus
from megarl.config.rollout import ServersConfig
from megarl.config.server_flags import flag_name
from megarl.errors import MegarlError
from megarl.inference.admin import answers, is_ready, with_capacity
from megarl.inference.launch import Launch
from megarl.inference.sglang_flags import server_ranks, server_settings
from megarl.models import read_architecture
from megarl.models.fp8 import Fp8Tensors
from megarl.processes.caches import CACHE_VARIABLE, kernel_cache_settings
from megarl.processes.child import Child, log_tail
from megarl.processes.forkserver import ForkAddress, ForkedChild, start_fork_server
from megarl.processes.network import LOOPBACK, Port, gloo_settings
from megarl.processes.startup import spin_briefly
from megarl.records import Endpoint

_PROBE_SECONDS = 10
_MEETING_PORTS = 14  # with DP attention SGLang also binds ports up to 13 above `--dist-init-addr`
# The flags that choose FP8's kernels, and the fields that they set.
_FP8_KERNELS = {"fp8_gemm_backend": "fp8_gemm_runner_backend", "moe_runner_backend": "moe_runner_backend"}
# On SM100 (B200, GB200) SGLang gives these families a MoE runner that records no routes.
_ROUTED_IN_KERNEL = ("deepseek_v3", "glm4_moe", "qwen3_moe")


@dataclass(frozen=True)
class ServerSpec:
    """What all of a run's servers have in common."""

    model: Path
    device: str
    dtype: str
    servers: ServersConfig
    logs: Path
    routes: bool  # whether replies carry the experts that each token was routed to
    sync_flags: list[str] = field(default_factory=list)
    loads_weights: bool = False  # from the model's files, as a teacher does; otherwise they come by sync
    colocated: bool = False  # it must be able to release its GPU memory
    threads: int = 1  # of each rank on a CPU
    fork_server: ForkAddress | None = None  # from `preload_sglang`; without it each server imports SGLang


class NodeShare(NamedTuple):
    """One node's part of a server that spans several nodes. Part 0 answers requests."""

    number: int
    meeting_point: str


class ServerProcess:
    """The supervisor of one server. The server holds dummy weights until its first sync."""

    def __init__(self, name: str, spec: ServerSpec, host: str = LOOPBACK) -> None:
        self.name, self.spec, self.host = name, spec, host
        self.child: Child | ForkedChild | None = None
        self._port: Port | None = None
        self._starts = 0

    def meeting_point(self) -> str:
        """Reserve the URL at which a spanning server's parts will meet. Call it on part 0, for each start."""
        address = self._reserve_meeting_ports(self.host)
        if self.host == LOOPBACK:  # A TCP store would listen on every interface. torch reads only the path.
            return f"file://{address}{tempfile.mkdtemp()}/rendezvous"
        return f"tcp://{address}"

    def start(self, part: NodeShare | None = None) -> Endpoint:
        """Start the server in place of any earlier one, with a new port and keys, and wait until it is ready.

        Of a server that spans nodes, only part 0 waits: the other parts answer no requests.
        """
        self.stop()
        self._port = Port(self.host)
        url = f"http://{self.host}:{self._port.number}"
        endpoint = Endpoint(self.name, url, secrets.token_hex(32), secrets.token_hex(32), self._starts)
        self._starts += 1
        spec = self.spec
        fp8_flags, quantization = _fp8_settings(spec)
        flags = [*fp8_flags, *self._flags(endpoint, self._port.number, part)]
        meeting = part and part.meeting_point
        launch = Launch(
            str(spec.model), spec.device, spec.servers.tp, flags, meeting, spec.loads_weights, quantization
        )
        settings = launch.environment() | _environment(self.host, spec.threads)
        if spec.colocated:  # or a release would keep the CUDA graphs
            settings["SGLANG_MEMORY_SAVER_CUDA_GRAPH"] = "1"
        log = spec.logs / (f"{self.name}.{part.number}.log" if part and part.number else f"{self.name}.log")
        deadline = time.monotonic() + spec.servers.start_timeout
        if spec.fork_server:
            self.child = ForkedChild(spec.fork_server, settings, log, spec.servers.start_timeout)
        else:
            self.child = Child("megarl.inference.launch", settings, log)
        self._follower = follower = part is not None and part.number > 0
        while not follower and not is_ready(endpoint):
            if not self.child.running():
                raise MegarlError(f"{self.name} stopped while starting. {log_tail(log)}")
            if time.monotonic() > deadline:
                limit = f"rollout.servers.start_timeout ({spec.servers.start_timeout:g} s)"
                raise MegarlError(f"{self.name} was not ready within {limit}. {log_tail(log)}")
            time.sleep(0.05)
        self._endpoint = endpoint if follower else with_capacity(endpoint, spec.servers.start_timeout)
        return self._endpoint

    def watch(self) -> str | None:
        """Block until the server fails. Returns a message if it has stopped, or None if it has hung."""
        assert self.child is not None
        child, patience = self.child, self.spec.servers.hang_timeout
        while child.running(wait=min(_PROBE_SECONDS, patience)):
            try:
                if not self._follower:
                    answers(self._endpoint, patience)
            except TimeoutError:
                return None
        return f"stopped.\n{log_tail(child.log)}"

    def stop(self) -> None:
        if self.child:
            self.child.stop()
        if self._port:
            self._port.release()

    def _reserve_meeting_ports(self, host: str) -> str:
        """Give the address of a new run of ports. They stay reserved until the next call, or our end."""
        self._meeting_ports = Port(host, _MEETING_PORTS)
        return f"{host}:{self._meeting_ports.number}"

    def _flags(self, endpoint: Endpoint, port: int, part: NodeShare | None) -> list[str]:
        spec = self.spec
        options = {
            "host": self.host,
            "port": port,
            "api_key": endpoint.api_key,
            "admin_api_key": endpoint.admin_key,
            "dtype": spec.dtype,
            "tp_size": spec.servers.tp,
            "ep_size": spec.servers.ep,
            "load_format": "auto" if spec.loads_weights else "dummy",
            "skip_tokenizer_init": True,  # requests and replies are token ids
            "skip_server_warmup": spec.device == "cpu",
            "enable_return_routed_experts": spec.routes,
            "enable_memory_saver": spec.colocated,
            "enable_weights_cpu_backup": spec.colocated and spec.loads_weights,
            "enable_draft_weights_cpu_backup": spec.colocated,  # no sync would bring a draft model's back
            "log_level_http": "warning",
        }
        if part:
            address = urlsplit(part.meeting_point).netloc
            options |= {"nnodes": spec.servers.nodes, "node_rank": part.number, "dist_init_addr": address}
        elif server_settings(spec.servers.args).get("attn_dp_size", 1) > 1:
            options["dist_init_addr"] = self._reserve_meeting_ports(LOOPBACK)
        args = spec.servers.args
        if _would_lose_routes(spec):
            args = args | {"--moe-runner-backend": "flashinfer_trtllm_routed"}  # routes outside the kernel
        return [*_as_flags(options), *spec.sync_flags, *_as_flags(args)]


def preload_sglang(logs: Path) -> tuple[Child, ForkAddress]:
    """Begin importing SGLang for this machine's CPU servers, in a fork server that runs until stopped."""
    settings = _environment(LOOPBACK, threads=1)  # a fork would not copy a library's pool of threads
    return start_fork_server("megarl.inference.preload", settings, logs / "server-imports.log")


def _environment(host: str, threads: int) -> dict[str, str]:
    """The variables that a server gets in addition to its supervisor's."""
    return {
        # SGLang runs a bare `ninja`, and the environment may never have been activated.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        # For the caches of SGLang's other libraries. Ranks keep theirs, as downloaded models are beneath it.
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or kernel_cache_settings()[CACHE_VARIABLE],
        "SGLANG_HOST_IP": host,  # otherwise found by routing to a public DNS address
        **gloo_settings(host),
        "HF_HUB_OFFLINE": "1",
        "no_proxy": "*",
        # A server that has crashed would otherwise keep its requests waiting while it gathers dumps.
        "SGLANG_PYSPY_DUMP_BEFORE_CRASH": os.environ.get("SGLANG_PYSPY_DUMP_BEFORE_CRASH", "0"),
        "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": os.environ.get("SGLANG_CUDA_COREDUMP_BEFORE_CRASH", "0"),
        "OMP_NUM_THREADS": str(threads),
        **spin_briefly(),
    }


def _fp8_settings(spec: ServerSpec) -> tuple[list[str], dict[str, Any] | None]:
    """An FP8 server's further flags, and the `quantization_config` of its config.json."""
    if not spec.servers.quantization:
        return [], None
    ranks = server_ranks(spec.servers)
    tensors = Fp8Tensors(read_architecture(spec.model), ranks)
    # SGLang would make the shared expert one more routed one, whether or not both are quantised.
    options: dict[str, Any] = {
        "disable_shared_experts_fusion": any("shared" in x for x in tensors.unquantised)
    }
    if spec.device == "cuda" and any(gpu.capability[0] >= 10 for gpu in local_gpus()):
        for flag, setting in _FP8_KERNELS.items():
            if ranks.flags.get(setting, "auto") not in ("auto", "triton"):
                reason = "the others pack FP8's scales, and a sync sends them in float32"
                raise MegarlError(f"rollout.servers.args.{flag} must be triton on Blackwell: {reason}")
            options[flag] = "triton"
    return _as_flags(options), tensors.server_config


def _would_lose_routes(spec: ServerSpec) -> bool:
    """Whether SGLang, left to itself, would pick a MoE runner that chooses experts inside its kernel."""
    if spec.device != "cuda" or not spec.routes or spec.servers.quantization:
        return False
    args = {flag_name(flag): value for flag, value in spec.servers.args.items()}
    return (
        args.get("moe_runner_backend") in (None, "auto")
        and args.get("moe_a2a_backend") in (None, "none")
        and any(gpu.capability[0] == 10 for gpu in local_gpus())
        and read_architecture(spec.model).family in _ROUTED_IN_KERNEL
    )


def _as_flags(options: dict[str, Any]) -> list[str]:
    """Write options as a command line: True is a bare flag, and False or None is left out."""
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
