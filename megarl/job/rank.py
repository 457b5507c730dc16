"""The main function of a learner rank: it checks the job, sets up its log, runs, and reports any error.

Nothing here imports torch until the job has been checked, so that a mistake is reported within a second.
"""

import contextlib
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn, TextIO

from megarl.cluster.launcher import ERROR_FILE_VARIABLE
from megarl.config.distribution import version
from megarl.errors import MegarlError, printable
from megarl.inference.server import preload_sglang
from megarl.job.preflight import Job, check_job
from megarl.job.this_node import check_machine
from megarl.monitor.console import Console, log_line
from megarl.monitor.monitor import Monitor
from megarl.processes.caches import kernel_cache_settings
from megarl.processes.child import LEARNER_SETTINGS
from megarl.processes.forkserver import ForkAddress
from megarl.processes.linux import die_with_parent
from megarl.processes.startup import heavy_imports, redirect_output, spin_briefly
from megarl.rundir.folder import RunFolder, note_start
from megarl.rundir.safety import check_start

_USAGE = "usage: torchrun --nproc-per-node N megarl/train.py cfg.yaml [key=value ...], or `megarl train`"
_REPORTED = "megarl has printed the cause above"  # shown in torchrun's summary of the failure
_ECHO_SECONDS = 60  # how long a rank waits to be ended before it prints an error that another met first


def main(arguments: list[str], parent: int) -> NoReturn:
    """Run one rank and exit. `parent` is the id of the process that started it, with which it dies."""
    if not arguments or arguments[0].startswith("-") or "LOCAL_WORLD_SIZE" not in os.environ:
        sys.exit(_USAGE)
    # Ray and the servers end with this process, so any signal may simply end it.
    die_with_parent(parent)
    note_start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    rank = int(os.environ["RANK"])
    # Keep the terminal for progress and errors. Whatever libraries print will go to the log.
    out, err = (
        os.fdopen(os.dup(descriptor), "w", buffering=1, errors="backslashreplace") for descriptor in (1, 2)
    )
    try:
        set_environment()
        job = check_job(arguments[0], arguments[1:], int(os.environ["WORLD_SIZE"]), inputs=rank == 0)
        check_machine(job, int(os.environ["LOCAL_WORLD_SIZE"]))
        folder = RunFolder(job.config.run.dir)
        check_start(folder, job.config.model.path)
        log = folder.logs / f"rank-{rank}.log"
        redirect_output(log)
    except (MegarlError, OSError) as error:
        known = isinstance(error, MegarlError)
        _report(str(error) if known else f"cannot start: {error}", err, first=rank == 0)
        sys.exit(1)
    console = Console(out, job.config.run.steps, folder.console) if rank == 0 else None
    if console:
        log_line(folder.console, f"megarl {version()}")
    with contextlib.ExitStack() as cleanup:
        code = _run(job, folder, console, cleanup, log, err)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # the destructors of process groups can wait on peers that are gone


def set_environment() -> None:
    """Set the variables that libraries read once, when they load or when CUDA starts."""
    os.environ.update(spin_briefly() | kernel_cache_settings())
    for name, value in LEARNER_SETTINGS.items():
        os.environ.setdefault(name, value)


def _run(
    job: Job,
    folder: RunFolder,
    console: Console | None,
    cleanup: contextlib.ExitStack,
    log: Path,
    err: TextIO,
) -> int:
    """Run the job, and return the exit code. An error is reported before `cleanup` stops anything."""
    ranks = None
    try:
        with contextlib.closing(console) if console else contextlib.nullcontext():
            fork_server = _preload_servers(job, folder, cleanup)
            with heavy_imports():
                from megarl.cluster.ranks import Ranks
                from megarl.job.launch import run_job

            ranks = Ranks(job.config)
            run_job(job, ranks, folder, Monitor(job.config.monitor, folder, console), cleanup, fork_server)
    except BaseException as error:
        traceback.print_exc()
        if first := ranks.first_to_fail() if ranks else os.environ["LOCAL_RANK"] == "0":
            log_line(folder.console, "error: " + printable(_describe(error, log), keep="\n"))
        _report(_describe(error, log), err, first=first)
        return 1
    return 0


def _preload_servers(job: Job, folder: RunFolder, cleanup: contextlib.ExitStack) -> ForkAddress | None:
    """On rank 0, begin importing SGLang now, so that it goes on while this rank imports and Ray starts.

    Only a CPU server can be forked, and only a run on one machine knows this early where its servers go.
    """
    config = job.config
    elsewhere = config.rollout.servers.urls or config.cluster.server_nodes or config.cluster.ray_address
    one_machine = not elsewhere and int(os.environ["LOCAL_WORLD_SIZE"]) == job.ranks
    if config.run.device != "cpu" or not one_machine or not config.generates or os.environ["RANK"] != "0":
        return None
    process, address = preload_sglang(folder.logs)
    cleanup.callback(process.stop)
    return address


def _describe(error: BaseException, log: Path) -> str:
    """The message for the user: our own errors as they are, and any other in one line."""
    if isinstance(error, MegarlError):
        return str(error)
    last_line = str(error).strip().rpartition("\n")[2]
    cause = f"{type(error).__name__}: {last_line:.500}"
    return f"rank {os.environ['RANK']} failed with {cause}\nThe traceback is in {log}"


def _report(message: str, err: TextIO, *, first: bool) -> None:
    """Print an error once for the whole run. When one rank fails, the others usually fail because of it."""
    if not first:
        time.sleep(_ECHO_SECONDS)  # the launcher ends this rank once the first one has exited
    print(f"error: {printable(message, keep='\n')}", file=err)
    if summary := os.environ.get(ERROR_FILE_VARIABLE):
        with contextlib.suppress(OSError):  # as on a full disk
            Path(summary).write_text(json.dumps({"message": _REPORTED, "timestamp": int(time.time())}))
