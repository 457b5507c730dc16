"""Giving each of a test's processes a GPU, on a machine that may have only one."""

import os

import torch


def take_gpu(index):
    """Make a GPU this process's own, and return it. Where there are too few, they are shared.

    NCCL refuses two ranks on one GPU of one host. So a process that shares tells NCCL that it is on another
    host, and the two talk through sockets on loopback. The collectives are NCCL's own, but not over NVLink.
    """
    count = torch.cuda.device_count()
    os.environ.update(NCCL_HOSTID=f"host-{index // count}", NCCL_NET="Socket")
    torch.cuda.set_device(index % count)
    return torch.device("cuda", index % count)
