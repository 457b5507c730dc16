"""What the batch script asks Slurm for, and what it does with a run that will not stop."""

import os
import re
import shlex
import signal

import pytest
from huggingface_hub import constants

from megarl.cli.slurm import prepare_array
from tests.support.runs import MEGARL, Command, write_job
from tests.support.slurm import needs_slurm, on_slurm

# Slurm's commands, with a run that ignores STOP, and ends only when it is told to fail or the job has gone.
SLURM = {
    "srun": 'echo "$@" "$MEGARL_STARTED" >>srun.txt\n'
    "until [[ -e fail || -e requeued.txt ]]; do sleep 0.05; done; exit 7",
    "scontrol": '[[ $1 == show ]] && printf "a\\nb\\nc\\n" || echo "$@" >requeued.txt',
}
JOB = {
    "SLURM_JOB_ID": "9",
    "SLURM_ARRAY_JOB_ID": "8",
    "SLURM_ARRAY_TASK_ID": "0",
    "SLURM_JOB_NODELIST": "a,b,c",
}


def script(folder, model, **sections):
    return prepare_array(str(write_job(folder, model, **sections)), [], []).script()


@pytest.mark.parametrize(
    ("slurm", "expected"),
    [
        ({}, ["--mem=0"]),
        ({"memory": "512G"}, ["--mem=512G"]),
        ({"cpus_per_node": 4}, []),
        ({"options": ["--mem-per-gpu=100G"]}, ["--mem-per-gpu=100G"]),
        ({"options": ["--mem-bind=local"]}, ["--mem=0", "--mem-bind=local"]),
    ],
)
def test_whole_nodes_come_with_all_their_memory(tmp_path, moe_model, slurm, expected):
    lines = script(tmp_path, moe_model, slurm=slurm).splitlines()
    assert [line.split()[1] for line in lines if line.startswith("#SBATCH --mem")] == expected


def test_a_container_sees_the_hubs_cache(tmp_path, moe_model, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub := tmp_path / "hub"))
    bind, slurm = shlex.join(["--bind", str(hub)]), {"container": {"image": "megarl.sif"}}
    assert bind not in script(tmp_path, moe_model, slurm=slurm)  # Apptainer refuses a missing folder
    hub.mkdir()
    assert bind in script(tmp_path, moe_model, slurm=slurm)


def test_enroot_goes_through_the_options_that_pyxis_adds_to_srun(tmp_path, moe_model):
    container = {"program": "enroot", "image": "my image.sqsh", "binds": ["/data"]}
    text = script(tmp_path, moe_model, slurm={"container": container, "srun_options": ["--mpi=none"]})
    [mounts] = re.findall(r"--container-mounts=(\S+)", text)
    assert {"/data:/data", f"{tmp_path}/run:{tmp_path}/run"} <= set(mounts.split(","))
    assert "--mpi=none '--container-image=my image.sqsh'" in text
    assert "enroot exec" not in text


def test_a_run_that_is_late_to_stop_is_requeued_while_it_makes_progress(tmp_path, moe_model):
    cluster = {"learner_ranks": 2, "server_nodes": 1, "timeout": 99.5}
    slurm = {"nodes": 3, "signal_seconds": 1}
    (tmp_path / "job.sh").write_text(script(tmp_path, moe_model, cluster=cluster, slurm=slurm))
    for name, body in SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/bash\ncd {shlex.quote(str(tmp_path))}\n{body}\n")
        (tmp_path / name).chmod(0o755)
    srun, requeued, log = tmp_path / "srun.txt", tmp_path / "requeued.txt", tmp_path / "run/slurm/8_0.log"

    def is_requeued_after_saving(checkpoint):
        (tmp_path / "run/checkpoints" / checkpoint).mkdir(parents=True)
        for file in (srun, requeued, log, tmp_path / "fail"):
            file.unlink(missing_ok=True)
        path = f"{tmp_path}:{os.environ['PATH']}"
        with Command(["bash", tmp_path / "job.sh"], tmp_path / "out", PATH=path, **JOB) as job:
            job.until(srun.exists)
            job.process.send_signal(signal.SIGUSR1)
            job.until(lambda: requeued.exists() or "not requeued" in log.read_text())
            (tmp_path / "fail").touch()
            job.wait()
        return requeued.exists()

    assert is_requeued_after_saving("step_000010")
    assert requeued.read_text() == "requeue 8_0\n"
    assert "--rdzv-conf read_timeout=100,join_timeout=100 " in srun.read_text()
    assert srun.read_text().endswith(" 0\n")  # a STOP counts even if srun takes long to start the learner
    assert not is_requeued_after_saving("step_000020.incomplete")
    assert is_requeued_after_saving("step_000020")


@needs_slurm
@pytest.mark.engines
@pytest.mark.slow
def test_slurm_itself_starts_a_late_run_again(tmp_path, moe_model):
    # In the container's place: a run that is signalled and never stops, and that ends well when restarted.
    run = '[[ $SLURM_RESTART_COUNT ]] && exit; scancel --batch --signal=USR1 "$SLURM_JOB_ID"; exec sleep 600'
    (tmp_path / "apptainer").write_text(f"#!/bin/bash\n{run}\n")
    (tmp_path / "apptainer").chmod(0o755)
    job = write_job(tmp_path, moe_model, slurm={"signal_seconds": 3, "container": {"image": "any.sif"}})
    arguments = on_slurm([MEGARL, "slurm", job, "--wait"], nodes=1)
    with Command(arguments, tmp_path / "console.txt", PATH=f"{tmp_path}:{os.environ['PATH']}") as command:
        command.succeed()
    assert "#SBATCH --mem=0\n" in (tmp_path / "run/slurm/1.sh").read_text()
    assert (tmp_path / "run/slurm/1_0.log").read_text().count("did not stop within") == 1
