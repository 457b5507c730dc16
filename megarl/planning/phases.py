"""The peak of each phase on a GPU that the learner and a server take turns on."""

from dataclasses import dataclass

from megarl.config.schema import Config
from megarl.models import Architecture
from megarl.planning.hardware import GIB
from megarl.planning.kv_cache import static_bytes
from megarl.planning.memory import RankMemory, server_weights

LEARNER_SCRATCH = 2 * GIB  # the most that a sleeping learner's tensors may take, as the rehearsal checks
# These two are estimates. Neither role can give back its CUDA context or NCCL's buffers.
_LEARNER_CONTEXT = 2 * GIB
_SERVER_ASLEEP = 3 * GIB  # also its attention kernels' workspace, and the buffers of its CUDA graphs


@dataclass(frozen=True)
class PhaseMemory:
    """The most bytes that each role holds on one GPU during a phase."""

    learner: int
    server: int

    @property
    def total(self) -> int:
        return self.learner + self.server


def sleeping_learner(config: Config) -> int:
    """The bytes of a server's GPU that a learner rank occupies while the server generates."""
    return LEARNER_SCRATCH + _LEARNER_CONTEXT if config.cluster.colocate else 0


def phase_memory(
    config: Config, architecture: Architecture, stages: list[RankMemory], gpu_bytes: int
) -> dict[str, PhaseMemory]:
    """The peaks on the fullest GPU of a colocated job, by phase.

    In `generate` the rest of the GPU is SGLang's reserve. In the others it is the learner's headroom.
    """
    servers, asleep = config.rollout.servers, sleeping_learner(config)
    bucket = round(config.sync.bucket_mb * 2**20)  # a sender has two, and a receiver three
    return {
        "generate": PhaseMemory(asleep, static_bytes(servers, architecture, gpu_bytes, asleep)),
        "train": PhaseMemory(max(stage.total for stage in stages), _SERVER_ASLEEP),
        "sync": PhaseMemory(
            max(stage.weights for stage in stages) + LEARNER_SCRATCH + 2 * bucket,
            server_weights(servers, architecture, config.model.dtype) + _SERVER_ASLEEP + 3 * bucket,
        ),
    }
