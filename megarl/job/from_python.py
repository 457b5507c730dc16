"""`megarl.run`: training from a Python program or a notebook."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megarl.errors import MegarlError
from megarl.job.preflight import check_job
from megarl.rundir.folder import RunFolder


def run(
    config: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] | Mapping[str, Any] = ()
) -> Path:
    """Do what `megarl train` does, in a process of its own, and return the run's folder.

    `config` is a file, a shipped config's name, or the values themselves. `overrides` are `key=value` texts,
    or values by dotted key. Raises `MegarlError` if the config is refused or the run fails.
    """
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={_as_json(value)}" for key, value in overrides.items()]
    overrides = [overrides] if isinstance(overrides, str) else overrides
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as file:
        if isinstance(config, Mapping):
            print(_as_json(config), file=file, flush=True)
        name = file.name if isinstance(config, Mapping) else os.fspath(config)
        folder = RunFolder(check_job(name, overrides, inputs=False).config.run.dir)
        command = [sys.executable, "-m", "megarl", "train", name, *overrides]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
            try:
                errors = process.communicate()[1]
            except KeyboardInterrupt:
                process.terminate()  # which asks it to stop after a checkpoint
                process.communicate()
                raise
    if process.returncode:
        raise MegarlError(errors.strip() or f"the run ended with {process.returncode}; see {folder.logs}")
    print(errors, end="", file=sys.stderr)
    return folder.path


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=os.fspath)
