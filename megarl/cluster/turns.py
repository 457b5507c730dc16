"""Colocation: the learner and the servers take turns on the same GPUs.

                   the learner holds    a server holds
    wake_servers   nothing              weights, KV cache and CUDA graphs     the servers generate
    wake_learner   everything           nothing                               the learner trains
    wake_weights   its weights          room for its weights                  the weight sync

The learner's tensors wait in host memory (`megarl.learner.offload`). A server's are discarded
(`megarl.inference.sleep`), so its weights wake as garbage, and only the sync makes them a policy again.
"""

import time
from collections.abc import Callable
from typing import Protocol

from megarl.records import Metrics, Resident


class Occupant(Protocol):
    """A role that can give up its GPU memory and take it again. All ranks call it together."""

    def keep(self, resident: Resident) -> None:
        """Free or allocate GPU memory, so as to hold just this much."""


class GpuTurns:
    """Hands the GPUs from one role to the other. Unless they are `colocated`, every method does nothing.

    At first the learner has them, and no server has started. All ranks call each method together.
    """

    def __init__(
        self, learner: Occupant, servers: Occupant, barrier: Callable[[], None], *, colocated: bool
    ) -> None:
        self._learner, self._servers, self._barrier, self._colocated = learner, servers, barrier, colocated
        self._learner_holds, self._seconds = Resident.EVERYTHING, 0.0

    def wake_learner(self) -> None:
        """Put the servers to sleep, and bring all the learner's state onto the GPUs."""
        self._change(learner=Resident.EVERYTHING, servers=Resident.NOTHING)

    def wake_weights(self) -> None:
        """Leave both roles with their weights and nothing else, as a weight sync needs them."""
        self._change(learner=Resident.WEIGHTS, servers=Resident.WEIGHTS)

    def wake_servers(self) -> None:
        """Put the learner to sleep, and give the servers their KV caches. Those that are down may start."""
        self._change(learner=Resident.NOTHING, servers=Resident.EVERYTHING)

    def take_metrics(self) -> Metrics:
        """The time spent on sleeping and waking since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return {"perf/turn_seconds": seconds} if self._colocated else {}

    def _change(self, learner: Resident, servers: Resident) -> None:
        """The role that shrinks goes first, so that the two never need more than before or after."""
        if not self._colocated:
            return
        start = time.perf_counter()
        if learner < self._learner_holds:
            self._learner.keep(learner)
            self._barrier()  # a server spans the GPUs of several ranks
            self._servers.keep(servers)
        else:
            self._servers.keep(servers)
            self._learner.keep(learner)
        self._learner_holds = learner
        self._seconds += time.perf_counter() - start
