"""Keeping libraries' output off the console."""

import faulthandler
import os
import sys
from pathlib import Path


def redirect_output(log: Path) -> None:
    """Append all that this process and its children print from now on, native code included, to `log`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable(2)
