"""The main module of a server process: SGLang's own launcher, with its flags taken from the environment."""

import dataclasses
import json
import os
import tempfile
from pathlib import Path

from megarl.weights.source import copy_assets

VARIABLE = "MEGARL_SERVER"


@dataclasses.dataclass(frozen=True)
class Launch:
    model: str
    device: str
    ranks: int
    flags: list[str]

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(dataclasses.asdict(self))}


def main() -> None:
    launch = Launch(**json.loads(os.environ.pop(VARIABLE)))
    scratch = Path(tempfile.mkdtemp())
    # Ranks meet through a file, since the default TCP store listens on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/rendezvous"
    # The server is given no weights and no quantisation settings: the first sync fills it.
    (scratch / "model").mkdir()
    copy_assets(Path(launch.model), scratch / "model")
    flags = ["--model-path", str(scratch / "model"), *launch.flags]
    if launch.device == "cpu":
        from megarl.cpu import sglang as cpu

        cpu.install(launch.ranks)
        flags = [*cpu.FLAGS, *flags]

    from sglang.launch_server import load_plugins, prepare_server_args, run_server

    load_plugins()
    run_server(prepare_server_args(flags))


if __name__ == "__main__":
    main()
