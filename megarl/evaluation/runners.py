"""Where the jobs of `megarl eval --watch` run: on this machine, or under Slurm."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import Protocol

from megarl.cluster.slurm import commands as slurm
from megarl.config.cluster import SlurmConfig
from megarl.processes.linux import die_with_parent


class Runner(Protocol):
    """Starts evaluation jobs, and tells whether one has ended."""

    lasting: bool  # whether its jobs outlive the watcher

    def submit(self, arguments: list[str], log: Path) -> str:
        """Start Python with these arguments. Returns the job's id."""

    def active(self, job: str) -> bool:
        """Whether the job is still waiting or running."""


class LocalRunner:
    """Runs each job as a child process, which dies with the watcher."""

    lasting = False

    def __init__(self) -> None:
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def submit(self, arguments: list[str], log: Path) -> str:
        with log.open("ab") as output:
            process = subprocess.Popen(
                [sys.executable, "-P", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                preexec_fn=functools.partial(die_with_parent, os.getpid()),
                start_new_session=True,  # Ctrl-C must not reach the job, or it would count as a failure
            )
        self._processes[str(process.pid)] = process
        return str(process.pid)

    def active(self, job: str) -> bool:
        return self._processes[job].poll() is None


class SlurmRunner:
    """Submits each job to Slurm, where it goes on if the watcher is killed."""

    lasting = True

    def __init__(self, config: SlurmConfig, device: str, run: Path) -> None:
        self._slurm, self._gpus = config, device == "cuda"
        self._python = slurm.python_command(config, sys.executable, [Path.cwd(), run], gpus=self._gpus)

    def submit(self, arguments: list[str], log: Path) -> str:
        srun = ["srun"] * self._python[0].startswith("--")  # for its own options, or those of Pyxis
        return slurm.submit_job(
            self._slurm, "megarl-eval", [*srun, *self._python, *arguments], log, gpus=self._gpus
        )

    def active(self, job: str) -> bool:
        return slurm.job_state(job) == "active"
