"""On PYTHONPATH, makes one real server or learner rank fail at a chosen moment.

A test writes "kill" or "hang", and "generating" or "syncing", into the file $MEGARL_TEST_TRAP. The
first scheduler that is then in that state takes the file, and signals itself. With "learner-"
before the phase, a learner rank does.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

FUNCTIONS = {"generating": "run_batch", "syncing": "update_weights_from_tensor"}
FUNCTIONS |= {
    "learner-generating": "_next_batch",
    "learner-training": "_add_gradients",
    "learner-syncing": "sync_weights",
    "learner-exporting": "_write_files",
}
SIGNALS = {"kill": signal.SIGKILL, "hang": signal.SIGSTOP}


def watch(trap):
    while True:
        time.sleep(0.001 if trap.exists() else 0.1)
        with contextlib.suppress(FileNotFoundError, ValueError):
            how, when = trap.read_text().split()
            frame = sys._current_frames()[threading.main_thread().ident]
            while frame and frame.f_code.co_name != FUNCTIONS[when]:
                frame = frame.f_back
            if frame:
                trap.unlink()
                os.kill(os.getpid(), SIGNALS[how])


if "megarl.inference.preload" in sys.orig_argv and "megarl.processes.guardian" not in sys.orig_argv:
    arguments = [Path(os.environ["MEGARL_TEST_TRAP"])]
    os.register_at_fork(
        after_in_child=lambda: threading.Thread(target=watch, args=arguments, daemon=True).start()
    )
elif any(word.endswith("megarl/train.py") for word in sys.orig_argv):
    threading.Thread(target=watch, args=[Path(os.environ["MEGARL_TEST_TRAP"])], daemon=True).start()
