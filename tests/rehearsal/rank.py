"""What each rank runs in place of `megarl/train.py`, when `tests.rehearsal.cli` launches a run."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])  # was this folder, whose modules would shadow others
    parent = os.getppid()

    from megarl.job import rank
    from megarl.processes.startup import heavy_imports

    rank.set_environment()  # before torch is imported
    with heavy_imports():
        import torch._dynamo  # noqa: F401  (Transformer Engine needs more of it than a CPU rank's stand-in has)

        from megarl.cpu import megatron
        from tests.rehearsal import on_cpu, wheel

    wheel.accept_on_cpu()
    # Not yet installed: a rank does that after it has started Ray, which would inherit its environment.
    vars(megatron)["install"] = on_cpu.install
    rank.main(sys.argv[1:], parent)
