"""The main module of the fork server from which CPU servers start, with SGLang already imported.

Importing SGLang takes most of a CPU server's start. A GPU server cannot be forked, as SGLang's imports
initialise CUDA.
"""

import os

from setproctitle import setproctitle

from megarl.cpu.sglang import import_sglang
from megarl.inference import launch
from megarl.processes.forkserver import serve_forks
from megarl.processes.startup import heavy_imports


def _run_server() -> None:
    import torch

    setproctitle("sglang::server")
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))  # OpenMP read the fork server's value
    launch.main()


if __name__ == "__main__":
    # Also lets SGLang name its processes: setproctitle cannot begin once the environment has been replaced.
    setproctitle("sglang::fork_server")
    with heavy_imports():
        import_sglang()
    serve_forks(_run_server)
