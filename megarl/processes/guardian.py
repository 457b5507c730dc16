"""Runs a command, and ends all its descendants when it ends or when the parent does.

    python -m megarl.processes.guardian PARENT_PID SCRATCH COMMAND...

It works however the parent ends, SIGKILL included, and touches only processes below itself.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from megarl.processes.linux import adopt_orphans, raise_file_limit

POLL_SECONDS = 0.1


def main(parent: int, scratch: str, command: list[str]) -> int:
    adopt_orphans()
    raise_file_limit()
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    try:
        child = subprocess.Popen(command)
        while child.poll() is None and os.getppid() == parent and not stopping.wait(POLL_SECONDS):
            pass
    finally:
        shared = _shared_memory()
        _kill_descendants()
        for path in shared:
            path.unlink(missing_ok=True)
        shutil.rmtree(scratch, ignore_errors=True)
    code = child.returncode or 0
    return code if code >= 0 else 128 - code


def _shared_memory() -> set[Path]:
    """The files in /dev/shm that an SGLang server below us has mapped. It never removes them itself."""
    paths: set[Path] = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            maps = Path(f"/proc/{process.pid}/maps").read_text(errors="replace")
            paths.update(map(Path, re.findall(r"/dev/shm/(?:sglang_loads|sgl_shm)_[\w.-]+", maps)))
    return paths


def _kill_descendants() -> None:
    # Repeated, because a process may fork between the listing and the kill.
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=POLL_SECONDS)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
