"""The main module of a server process, which runs SGLang's own launcher.

The flags come through the environment, because they hold keys, and any user can read a command line.
"""

import dataclasses
import importlib.util
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from megarl.models import read_architecture
from megarl.models.assets import copy_assets
from megarl.processes.startup import heavy_imports

VARIABLE = "MEGARL_SERVER"


@dataclasses.dataclass(frozen=True)
class Launch:
    """What a supervisor tells the server process that it starts."""

    model: str
    device: str
    ranks: int  # the tensor-parallel size
    flags: list[str]
    meeting_point: str | None = None  # the URL at which the ranks of a server on several nodes meet
    loads_weights: bool = False
    quantization: dict[str, Any] | None = None  # for the server's config.json

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(dataclasses.asdict(self))}


def main() -> None:
    launch = Launch(**json.loads(os.environ.pop(VARIABLE)))
    scratch = Path(tempfile.mkdtemp())
    # On one node ranks meet through a file, since the default TCP store listens on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (
        launch.meeting_point or f"file://{scratch}/rendezvous"
    )
    # The policy's server is given no weights: the first sync fills it.
    (scratch / "model").mkdir()
    copy_assets(Path(launch.model), scratch / "model")
    if launch.loads_weights:
        _link_weights(Path(launch.model), scratch / "model")
    flags = [
        "--model-path",
        str(scratch / "model"),
        *_prepare_family(scratch / "model", launch),
        *launch.flags,
    ]
    os.environ.setdefault("SGLANG_DISABLED_MODEL_ARCHS", ",".join(_unrelated_models(scratch / "model")))
    with heavy_imports():
        if launch.device == "cpu":
            from megarl.cpu import sglang as cpu

            cpu.install(launch.ranks, json.loads((scratch / "model/config.json").read_bytes()))
            flags = [*cpu.FLAGS, *flags]

        from sglang.launch_server import load_plugins, prepare_server_args, run_server

    load_plugins()
    run_server(prepare_server_args(flags))


def _link_weights(source: Path, model: Path) -> None:
    """Give the server's folder the weights as they are stored, quantised or not."""
    (model / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_bytes())))
    for file in source.glob("model*.safetensors*"):
        (model / file.name).symlink_to(file.resolve())


def _prepare_family(model: Path, launch: Launch) -> list[str]:
    """Edit the server's copy of config.json and its environment as the family asks. Returns its flags."""
    serving, file = read_architecture(model).serving, model / "config.json"
    quantization = {"quantization_config": launch.quantization} if launch.quantization else {}
    file.write_text(json.dumps(serving.edit(json.loads(file.read_bytes())) | quantization))
    dtypes = [value for flag, value in itertools.pairwise(launch.flags) if flag == "--dtype"]
    dtype = "float32" if dtypes[-1] in ("float", "float32") else dtypes[0]  # the user's flags may widen ours
    os.environ["MEGARL_SERVER_DTYPE"] = dtype  # for a CPU's stand-ins
    for name, value in serving.environment.items():
        os.environ.setdefault(name, value.format(dtype=dtype))
    return [*serving.flags, *(serving.cpu_flags if launch.device == "cpu" else ())]


def _unrelated_models(model: Path) -> list[str]:
    """List SGLang's modules for other models, so that it skips them. Importing all takes many seconds."""
    classes = json.loads((model / "config.json").read_bytes()).get("architectures") or [""]
    package = importlib.util.find_spec("sglang")
    if package is None or package.origin is None:
        sys.exit("SGLang is not installed: run `megarl setup` on a CPU, or install megarl's extra `cuda`")
    files = Path(package.origin).parent.glob("srt/models/*.py")
    return [file.stem for file in files if f"class {classes[0]}".encode() not in file.read_bytes()]


if __name__ == "__main__":
    main()
