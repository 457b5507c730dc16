"""What a job needs beside its GPUs: host memory on a node, and disk for a checkpoint."""

import itertools
import math

from megarl.cluster.allocation import Allocation
from megarl.config.schema import Config
from megarl.models import Architecture
from megarl.models.lora import adapted_layers
from megarl.models.parallel import is_frozen
from megarl.planning.memory import RankMemory, learner_memory, server_weights, tensor_bytes

_SAVED_STATE = 12  # bytes for each trained weight: its master copy and Adam's two moments, in float32
_OFFLOADED_STATE = _SAVED_STATE + 4  # and the copy of its gradient that Adam reads on the CPU


def checkpoint_bytes(config: Config, architecture: Architecture) -> int:
    """The size of one checkpoint on disk. No replica is saved, so the layout does not change it."""
    dtype, freeze, total = config.model.dtype, config.learner.freeze, 0
    if rank := config.lora.rank:
        factors = sum(
            sum(layer.factor_sizes(rank)) for layer in adapted_layers(architecture, config.lora).values()
        )
        return factors * (_SAVED_STATE + (4 if dtype == "float32" else 2))
    for key, layout in architecture.megatron_tensors.items():
        trained = architecture.is_trained(key) and not is_frozen(layout.parts[0].box.name, freeze)
        total += tensor_bytes(layout, dtype)
        if trained:
            total += _SAVED_STATE * math.prod(layout.shape)
    return total


def host_bytes(config: Config, architecture: Architecture, ranks: int, placement: Allocation) -> int:
    """The bytes of tensors that the fullest node keeps in host memory, at most."""
    servers = config.rollout.servers
    in_memory = config.model_copy(
        update={"optimizer": config.optimizer.model_copy(update={"offload": False})}
    )
    stages = [
        _rank_bytes(config, architecture, memory) for memory in learner_memory(in_memory, architecture, ranks)
    ]
    by_rank = (stages[rank * len(stages) // ranks] for rank in range(ranks))  # stages vary slowest
    learner = max(map(sum, itertools.batched(by_rank, placement.ranks_per_node)))
    if config.run.device == "cuda" or not config.generates or servers.urls or config.cluster.ray_address:
        return learner
    served = server_weights(servers, architecture, config.model.dtype) * servers.tp * servers.count
    if placement.server_nodes:
        return max(learner, served // placement.server_nodes)
    return learner + served // placement.learner_nodes


def _rank_bytes(config: Config, architecture: Architecture, memory: RankMemory) -> int:
    """The host memory of one learner rank.

    `memory` must be computed without `optimizer.offload`, since its optimizer's size tells how many weights
    the rank updates.
    """
    updated = memory.optimizer // (8 if config.model.dtype == "float32" else 12)
    if config.checkpoint.background:  # the writer copies all that the rank saves, so that training can go on
        saving = memory.weights + _SAVED_STATE * updated
    else:  # it stages one tensor at a time, and none is larger than the embedding in float32
        saving = 4 * architecture.vocab_size * architecture.hidden_size // config.parallel.tp
    held = memory.weights if config.lora.rank else 0  # LoRA's base weights, at most
    if config.cluster.colocate:  # all but the gradients waits in host memory while the servers generate
        held += memory.weights + memory.copies + (0 if config.optimizer.offload else memory.optimizer)
    if config.run.device == "cpu":
        # Activations are left out: they are estimated for full micro-batches, which CPU runs seldom have.
        return saving + held + memory.weights + memory.gradients + memory.optimizer + memory.copies
    offloaded = _OFFLOADED_STATE * updated if config.optimizer.offload else 0
    return saving + held + offloaded
