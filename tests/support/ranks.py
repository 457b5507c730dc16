"""Running a function on several real ranks, forked from a process that has already imported Megatron."""

import faulthandler
import functools
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path

from megarl.processes.child import LEARNER_SETTINGS
from megarl.processes.startup import heavy_imports


def run_ranks(count, function, *args, device="cpu", rehearsed=False, timeout=180):
    """The results of `function(*args)` on each rank. The first error on any rank is raised here.

    `rehearsed` CPU ranks also have Transformer Engine, over the stand-ins of tests/rehearsal.
    """
    outcomes = _parent(device, rehearsed).submit(_launch, count, device, timeout, function, args).result()
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return [pickle.loads(outcome) for outcome in outcomes]


@functools.cache
def _parent(device, rehearsed):
    # Not multiprocessing's fork server: there is one for all tests, and this process patches torch.
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=_import_engines, initargs=(device, rehearsed))


def _import_engines(device, rehearsed):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    if device == "cuda":  # each rank imports Megatron for itself, as CUDA does not survive a fork
        import torch._dynamo  # noqa: F401

        from megarl.cluster.ranks import set_nccl_defaults
        from megarl.config.sync import SyncConfig

        os.environ.update(LEARNER_SETTINGS)
        set_nccl_defaults(SyncConfig())
    else:
        # Megatron looks for nvidia-resiliency-ext as it is imported. tools/setup.sh put it here.
        sys.path.append(f"{sys.prefix}/background")
        with heavy_imports():
            if rehearsed:
                from tests.rehearsal.on_cpu import install
            else:
                from megarl.cpu.megatron import install

            install()
            import megarl.learner.learner  # noqa: F401


def _launch(count, device, timeout, function, args):
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + timeout
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=_rank, args=(i, count, device, timeout, folder, function, args))
            for i in range(count)
        ]
        for rank in ranks:
            rank.start()
        while running := [rank.sentinel for rank in ranks if rank.is_alive()]:
            if any(rank.exitcode for rank in ranks) or not wait(running, deadline - time.monotonic()):
                break
        codes = [rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
            rank.join()
        if errors := sorted(folder.glob("*.error"), key=lambda file: file.stat().st_mtime_ns):
            return [pickle.loads(errors[0].read_bytes())]
        if codes != [0] * count:
            return [RuntimeError(f"the ranks hung or crashed: exit codes {codes}")]
        return [(folder / f"{i}.result").read_bytes() for i in range(count)]


def _rank(rank, count, device, timeout, folder, function, args):
    import torch.distributed as dist

    from tests.support.gpus import take_gpu

    faulthandler.dump_traceback_later(timeout - 1)  # shows where a rank hangs
    try:
        if device == "cuda":
            take_gpu(rank)
        store = dist.FileStore(str(folder / "store"), count)
        dist.init_process_group(
            "nccl" if device == "cuda" else "gloo", store=store, rank=rank, world_size=count
        )
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
        dist.barrier()
        if device == "cuda":  # NCCL may still be sending when its barrier ends, so meet once more
            store.set(f"done {rank}", "")
            store.wait([f"done {each}" for each in range(count)])
    except Exception as error:
        error.add_note(f"On rank {rank}: {traceback.format_exc()}")
        (folder / f"{rank}.partial").write_bytes(pickle.dumps(error))
        (folder / f"{rank}.partial").rename(folder / f"{rank}.error")
        raise SystemExit(1) from None
