"""`megarl slurm`: from a config and its sweeps to a job array in which every point has been checked."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megarl.cluster.allocation import allocate
from megarl.cluster.batch_script import Task, batch_script
from megarl.cluster.slurm import AS_TYPED, sbatch
from megarl.cluster.sweep import point_name, sweep_points
from megarl.config.files import find_config, literal, merged_text
from megarl.config.schema import Config
from megarl.errors import ConfigError
from megarl.monitor.console import printable
from megarl.preflight import Job, check_job
from megarl.runfolder import RunFolder
from megarl.weights.source import resolve_model


@dataclass(frozen=True)
class Array:
    file: Path
    config: Config  # of any one task
    root: Path
    tasks: list[Task]
    models: set[str]

    def script(self, file: Path | None = None) -> str:
        return batch_script(file or self.file, self.config, self.root, self.tasks)


def prepare_array(name: str, overrides: Sequence[str], sweeps: Sequence[str]) -> Array:
    """Writes nothing."""
    points = sweep_points(sweeps)
    tasks, problems, read = [], dict[str, list[str]](), set[tuple[str, ...]]()
    models = set[str]()
    for point in points:
        # Reading the prompts can take seconds, so it is done again only where they may differ.
        inputs = tuple(word for word in point if not word.startswith(("optimizer.", "run.", "algorithm.")))
        try:
            job = check_job(name, [*overrides, *point], inputs=inputs not in read)
            read.add(inputs)
            models.add(job.config.model.path)
            tasks.append(_task(job, overrides, point))
        except ConfigError as error:
            for problem in error.problems:
                problems.setdefault(problem, []).append(" ".join(point))
    if problems:
        raise ConfigError(
            [p if len(at) == len(points) else f"with {at[0]}: {p}" for p, at in problems.items()]
        )
    root = tasks[0].folder.parent if sweeps else tasks[0].folder
    return Array(find_config(name).absolute(), job.config, root, tasks, models)


def submit_array(array: Array, *, wait: bool) -> int:
    """The highest of the tasks' exit codes with `wait`, and otherwise 0."""
    logs = array.root / "slurm"
    for model in array.models:  # now, and not while the nodes wait
        resolve_model(model, weights=True)
    # Tasks read a copy, so that editing the config does not change those that have yet to start.
    text = merged_text(array.file)
    logs.mkdir(parents=True, exist_ok=True)
    (copy := logs / f"config-{zlib.crc32(text.encode()):08x}.yaml").write_text(text, "utf-8")
    script = array.script(copy)
    job, process = sbatch(script, wait=wait)
    (logs / f"{job}.sh").write_text(script, **AS_TYPED)
    print(f"Submitted job {job}. Its script and output are in {printable(str(logs))}")
    for number, task in enumerate(array.tasks):
        print(f"  {job}_{number}  {printable(str(task.folder))}", flush=True)
    return process.wait()


def _task(job: Job, overrides: Sequence[str], point: Sequence[str]) -> Task:
    allocation = allocate(job.config, job.ranks)
    folder = RunFolder(job.config.run.dir).path / point_name(point)
    settled = [f"run.dir={literal(str(folder))}", f"cluster.server_nodes={allocation.server_nodes}"]
    return Task(folder, [*overrides, *point, *settled], allocation)
