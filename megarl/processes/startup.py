"""What a process sets up as it starts: quick imports, its log file, and OpenMP's idle threads."""

import atexit
import contextlib
import faulthandler
import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megarl.processes.linux import raise_file_limit

# Frozen objects are not released at exit, and Triton's bindings would print a page about that leak.
atexit.register(gc.unfreeze)


@contextlib.contextmanager
def heavy_imports() -> Iterator[None]:
    """Pause the garbage collector while large libraries are imported, and exempt them from it afterwards.

    Modules last as long as the process, so scanning their objects is wasted time.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if enabled:
            gc.enable()


@contextlib.contextmanager
def hidden_packages(*names: str) -> Iterator[None]:
    """Make these packages look absent, so that a library imported meanwhile skips its optional use of them.

    A package that has already been imported stays visible.
    """
    modules: dict[str, Any] = sys.modules
    hidden = [name for name in names if name not in modules]
    modules.update(dict.fromkeys(hidden))  # Python refuses to import a name that maps to None
    try:
        yield
    finally:
        for name in hidden:
            del modules[name]


def import_transformers() -> None:
    """Import transformers without its listing of every installed package's files, a third of its import.

    It then looks a package's version up by the name that imports it, and so overlooks only FlashAttention.
    """
    from importlib import metadata

    listing = metadata.packages_distributions
    vars(metadata)["packages_distributions"] = dict
    try:
        import transformers  # noqa: F401
    finally:
        vars(metadata)["packages_distributions"] = listing


def redirect_output(log: Path) -> None:
    """Append all that this process and its children print from now on, native code included, to `log`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable(2)


def settle(log: Path, directory: Path) -> None:
    """Set up the process of a Ray actor."""
    redirect_output(log)
    raise_file_limit()  # each request in flight has a socket
    os.chdir(directory)  # the config's paths are relative to it


def spin_briefly() -> dict[str, str]:
    """The environment that makes OpenMP's idle threads sleep soon. Set it before torch is imported.

    By default a thread spins for milliseconds after each operation, waiting for the others. When another
    process has taken one of their cores, that makes generation twenty times slower. A user's choice stays.
    """
    return {} if {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys() else {"GOMP_SPINCOUNT": "10000"}
