"""The config section for what each role reserves in Ray."""

from pydantic import NonNegativeFloat, NonNegativeInt

from megarl.config.section import Section


class Reservation(Section):
    cpus: NonNegativeInt = 0
    """Cores that Ray sets aside for each process of this role."""
    memory_gib: NonNegativeFloat = 0.0
    """Memory that Ray sets aside for each."""


class WorkerReservation(Reservation):
    gpus: NonNegativeInt = 0
    """GPUs of each worker, which its reward processes see."""


class ResourcesConfig(Section):
    controller: Reservation = Reservation()
    worker: WorkerReservation = WorkerReservation()
    server: Reservation = Reservation()
