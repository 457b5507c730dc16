"""Why a job would run out of memory on given hardware."""

from megarl.config.rollout import ServersConfig
from megarl.config.schema import Config
from megarl.models import Architecture
from megarl.planning.hardware import GIB, MemorySize
from megarl.planning.kv_cache import cache_tokens
from megarl.planning.memory import RankMemory, server_weights
from megarl.planning.phases import PhaseMemory, sleeping_learner
from megarl.sampling.limits import held_out_tokens, longest_sequence

_HOST_HEADROOM = 0.1  # of a node, for the processes themselves and Ray's object store
_SMALLER_LEARNER = (
    "Raise parallel.pp, parallel.ep, parallel.tp or cluster.learner_ranks, "
    "or set learner.recompute or optimizer.offload"
)


def gpu_headroom(gpu_bytes: int) -> int:
    """What a learner's GPU keeps free for the CUDA context, NCCL, fragmentation and uneven experts."""
    return min(8 * GIB, gpu_bytes // 4)


def learner_problems(stages: list[RankMemory], gpu: MemorySize) -> list[str]:
    """Report if the fullest pipeline stage, with headroom, does not fit a GPU."""
    most, headroom = max(stage.total for stage in stages), gpu_headroom(gpu.bytes)
    if most + headroom <= gpu.bytes:
        return []
    return [
        f"the layout cannot fit: a learner rank needs {most / GIB:.1f} GiB and {headroom / GIB:.1f} of "
        f"headroom, and a GPU has {gpu.bytes / GIB:.1f} ({gpu.source}). {_SMALLER_LEARNER}"
    ]


def phase_problems(phases: dict[str, PhaseMemory], gpu: MemorySize) -> list[str]:
    """Report each phase of a colocated job in which both roles, with headroom, do not fit a GPU."""
    headroom = gpu_headroom(gpu.bytes)
    advice = {"train": _SMALLER_LEARNER, "sync": "Raise rollout.servers.tp, parallel.ep or parallel.pp"}
    return [
        f"the colocated layout cannot fit: in the phase `{name}` a learner rank needs "
        f"{phase.learner / GIB:.1f} GiB, a server {phase.server / GIB:.1f} and the headroom "
        f"{headroom / GIB:.1f}, and a GPU has {gpu.bytes / GIB:.1f} ({gpu.source}). {advice[name]}"
        for name, phase in phases.items()
        if name in advice and phase.total + headroom > gpu.bytes
    ]


def server_problems(
    config: Config, architecture: Architecture, gpu: MemorySize, servers: ServersConfig
) -> list[str]:
    """Report if a server's KV cache, beside its weights, cannot hold the longest sequence."""
    longest, _ = longest_sequence(config, architecture, training=True)
    if config.data.max_prompt_tokens and not config.agent.enabled:
        response = max(config.rollout.max_new_tokens, held_out_tokens(config.eval, config.rollout))
        longest = min(longest, config.data.max_prompt_tokens + response)
    dtype = config.model.dtype
    if (tokens := cache_tokens(servers, architecture, dtype, gpu.bytes, sleeping_learner(config))) >= longest:
        return []
    weights = server_weights(servers, architecture, dtype)
    return [
        f"the servers cannot fit: a rank's weights take {weights / GIB:.1f} GiB of a GPU's "
        f"{gpu.bytes / GIB:.1f} ({gpu.source}), which beside SGLang's reserve leaves room for {tokens:,} "
        f"tokens, and one sequence may have {longest:,}. Raise rollout.servers.tp or "
        "rollout.servers.args.mem_fraction_static"
    ]


def host_problems(config: Config, needed: int, host: MemorySize) -> list[str]:
    """Report if `needed` bytes, with headroom, do not fit a node's host memory."""
    if needed <= (1 - _HOST_HEADROOM) * host.bytes:
        return []
    uses = {
        "its weights and optimizer": config.run.device == "cpu",
        "cluster.colocate": config.cluster.colocate,
        "optimizer.offload": config.optimizer.offload,
        "checkpoint.background": config.checkpoint.background,
    }
    purpose = " and ".join(use for use, applies in uses.items() if applies) or "a checkpoint"
    return [
        f"the layout cannot fit: the run needs {needed / GIB:.1f} GiB of a node's host memory for {purpose}, "
        f"and {_HOST_HEADROOM:.0%} of headroom, and a node has {host.bytes / GIB:.1f} ({host.source}). "
        "Spread it over more nodes, or ask for larger ones with slurm.memory"
    ]
