"""What SGLang asks of CUDA's runtime and of NCCL even on a CPU."""

import torch
from sglang.srt.distributed.parallel_state import GroupCoordinator
from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS


def stand_in() -> None:
    # The buffer of routed experts is otherwise page-locked through the CUDA runtime.
    ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, **_: torch.empty(dims, dtype=dtype)
    # DP attention's collectives demand an NCCL communicator. Given none, they have a path through gloo.
    GroupCoordinator.require_pynccl_comm = lambda *_: None
