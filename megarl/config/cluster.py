"""The config sections that describe the machines."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.section import Section

type Line = Annotated[str, Field(pattern=r"^[^\n\r]*$")]  # it goes on one line of the batch script


class ClusterConfig(Section):
    """`cluster`: how many ranks and nodes a run has, and how they find each other."""

    learner_ranks: PositiveInt | None = None
    """Ranks that `megarl train` and `megarl slurm` launch; null is the fewest that fit `parallel`."""
    colocate: bool = False
    """The servers use the learner's GPUs, in turns with it. Training is then synchronous."""
    ray_address: str | None = None
    """An existing Ray cluster to join, as `host:port`; null starts a private one."""
    server_nodes: NonNegativeInt = 0
    """Nodes that run only servers, each through `megarl node`. `megarl slurm` sets it."""
    threads: PositiveInt | None = None
    """Threads of each rank on a CPU, and of an offloaded optimizer; null shares out the cores."""
    timeout: PositiveFloat = 1800.0
    """Seconds that a rank waits for the others, and that the run waits for its nodes to join."""
    gpu_memory_gib: PositiveFloat = 80.0
    """One GPU's memory, for `megarl plan` and `megarl slurm`. Where the job runs, its real size counts."""
    check_memory: bool = True
    """Refuse a job that the plan expects to run out of GPU or host memory; false only warns."""


class ContainerConfig(Section):
    """`slurm.container`: the image in which a Slurm job runs."""

    image: str | None = None
    """An image with megarl installed; null runs without a container."""
    program: Literal["apptainer", "singularity", "enroot"] = "apptainer"
    """What runs the image. `enroot` goes through Pyxis, the plug-in of `srun`."""
    binds: list[str] = []
    """Folders to mount, as `source` or `source:destination`, besides the working directory and `run.dir`."""
    options: list[str] = []
    """Further arguments of that command's `exec`, or with `enroot` of `srun`."""
    python: str = "python"
    """The Python interpreter inside the image."""


class SlurmConfig(Section):
    """`slurm`: what `megarl slurm` asks `sbatch` for."""

    nodes: PositiveInt = 1
    """Nodes for each run. The learner takes the first ones that it needs, and servers get the rest."""
    gpus_per_node: PositiveInt = 8
    """GPUs on each node, which are asked for when `run.device` is `cuda`."""
    cpus_per_node: PositiveInt | None = None
    """Cores on each node; null asks for whole nodes."""
    memory: Line | NonNegativeInt | None = None
    """Memory on each node, as `512G`; null is all of a whole node, and otherwise Slurm's default."""
    partition: Line | None = None
    """The partition to submit to; null is Slurm's default."""
    account: Line | None = None
    """The account to charge; null is Slurm's default."""
    time: Annotated[str, Field(pattern=r"^\d+(-\d+)?(:\d+){0,2}$")] | PositiveInt | None = None
    """The time limit, as `4:00:00`, `2-00:00:00` or a number of minutes."""
    signal_seconds: Annotated[int, Field(gt=0, le=65535)] = 600
    """How long before the time limit a run is told to write a checkpoint and requeue itself."""
    throttle: PositiveInt | None = None
    """The most tasks of the array that run at once."""
    options: list[Annotated[str, Field(pattern=r"^--[^\n\r]+$")]] = []
    """Further options of `sbatch`, as `--qos=high`."""
    srun_options: list[Annotated[str, Field(pattern=r"^--[^\n\r]+$")]] = []
    """Further options of `srun`, as `--mpi=none`."""
    container: ContainerConfig = ContainerConfig()


class Reservation(Section):
    """What Ray sets aside for each process of one role."""

    cpus: NonNegativeInt = 0
    """Cores that Ray sets aside for each process of this role."""
    memory_gib: NonNegativeFloat = 0.0
    """Memory that Ray sets aside for each process of this role."""


class WorkerReservation(Reservation):
    """A rollout worker's reservation, which may include GPUs for a reward model."""

    gpus: NonNegativeInt = 0
    """GPUs of each worker, which its reward processes see."""


class ResourcesConfig(Section):
    """`resources`: the reservation of each role that runs as a Ray actor."""

    controller: Reservation = Reservation()
    worker: WorkerReservation = WorkerReservation()
    server: Reservation = Reservation()
