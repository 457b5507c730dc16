"""Slurm's command line: options for `sbatch`, submitting a script, and asking after a job."""

import re
import shlex
import subprocess
from pathlib import Path
from typing import Any, Literal

from megarl.config.cluster import SlurmConfig
from megarl.errors import MegarlError

_ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)

# Paths in a script keep their bytes, even under a locale that cannot decode them.
AS_TYPED: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape"}


def directives(slurm: SlurmConfig, name: str, *, nodes: int, gpus: bool) -> list[str]:
    """The options of `sbatch` that every job of ours has."""
    whole_nodes = slurm.cpus_per_node is None
    # --exclusive brings all of a node's CPUs, but only the site's default memory; 0 asks for all of it.
    # sbatch refuses --mem beside --mem-per-cpu or --mem-per-gpu.
    memory_given = slurm.memory is not None or any(re.match("--mem(=| |-per-)", o) for o in slurm.options)
    values = {
        "job-name": name,
        "nodes": nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": slurm.gpus_per_node if gpus else None,
        "cpus-per-task": slurm.cpus_per_node,
        "mem": 0 if whole_nodes and not memory_given else slurm.memory,
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        "output": "/dev/null",  # each script opens its own log, since Slurm would read the path as a pattern
    }
    options = [f"--{key}={value}" for key, value in values.items() if value is not None]
    if whole_nodes:
        options.append("--exclusive")
    return options + slurm.options


def header(options: list[str]) -> str:
    """The start of a batch script: the interpreter, and an `#SBATCH` line for each option."""

    def quoted(option: str) -> str:
        key, _, value = option.partition("=")
        plain = re.fullmatch(r"[\w.,:%@/+=-]*", value)
        return option if plain else key + '="' + re.sub(r'(["\\])', r"\\\1", value) + '"'

    return "#!/bin/bash\n" + "".join(f"#SBATCH {quoted(option)}\n" for option in options)


def sbatch(script: str, *, wait: bool = False) -> tuple[str, subprocess.Popen[str]]:
    """Submit a script. Return the job's id and the `sbatch` process, which with `wait` ends with the job."""
    command = ["sbatch", "--parsable", "--wait"] if wait else ["sbatch", "--parsable"]
    try:
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, **AS_TYPED)
    except FileNotFoundError:
        raise MegarlError("there is no `sbatch` on PATH; is this a Slurm login node?") from None
    assert process.stdin and process.stdout and process.stderr
    with process.stdin:
        process.stdin.write(script)
    if not (job := process.stdout.readline().strip().partition(";")[0]):
        raise MegarlError(f"Slurm refused the job: {process.stderr.read().strip()}")
    return job, process


def submit_job(slurm: SlurmConfig, name: str, command: list[str], log: Path, *, gpus: bool = False) -> str:
    """Run `command` on one node, in the present working directory. Returns the job's id."""
    options = directives(slurm, name, nodes=1, gpus=gpus)
    log.parent.mkdir(parents=True, exist_ok=True)
    body = f"exec >>{shlex.quote(str(log.absolute()))} 2>&1\ncd {shlex.quote(str(Path.cwd()))} || exit\n"
    job, process = sbatch(f"{header(options)}{body}exec {shlex.join(command)}\n")
    process.wait()
    return job


def job_state(job: str) -> Literal["active", "done", "failed"]:
    """Ask Slurm for a job's state. One that it has forgotten counts as failed, so look for a result first."""
    command = ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode and "Invalid job id" not in answer.stderr:
        return "active"  # the controller is busy or restarting, and the job is unaffected
    state = answer.stdout.strip()
    if state == "COMPLETED":
        return "done"
    return "failed" if not state or state in _ENDED else "active"


def python_command(slurm: SlurmConfig, python: str, folders: list[Path], *, gpus: bool) -> list[str]:
    """The arguments with which `srun` starts `python`, or the container's with `folders` mounted."""
    container = slurm.container
    if container.image is None:
        return [*slurm.srun_options, python]
    for folder in folders:
        if set(str(folder)) & set(",:"):
            raise MegarlError(
                f"{container.program} cannot mount {folder}, as its name has a comma or a colon"
            )
    mounts = dict.fromkeys([*map(str, folders), *container.binds])
    # Packages in the user's home would shadow the image's.
    if container.program == "enroot":
        pairs = ",".join(mount if ":" in mount else f"{mount}:{mount}" for mount in mounts)
        pyxis = [f"--container-image={container.image}", f"--container-mounts={pairs}"]
        pyxis += [f"--container-workdir={Path.cwd()}", "--no-container-mount-home", *container.options]
        return [*slurm.srun_options, *pyxis, "env", "PYTHONNOUSERSITE=1", container.python]
    options = ["--no-home", "--env", "PYTHONNOUSERSITE=1"]
    if gpus:
        options.append("--nv")
    for bind in mounts:
        options += ["--bind", bind]
    command = [container.program, "exec", *options, *container.options, container.image, container.python]
    return [*slurm.srun_options, *command]
