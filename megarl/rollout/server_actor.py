"""The Ray actor that supervises one server. In a file of its own, its process imports no worker's code."""

from pathlib import Path

import ray

from megarl.inference.server import ServerProcess, ServerSpec
from megarl.processes.startup import settle


class ServerActor(ServerProcess):
    def __init__(self, log: Path, directory: Path, name: str, spec: ServerSpec) -> None:
        settle(log, directory)
        super().__init__(name, spec, ray.util.get_node_ip_address())
