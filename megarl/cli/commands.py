"""The `megarl` command. Each command imports what it needs, so that `--help` is instant."""

import dataclasses
import io
import json
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import Annotated

import typer

from megarl.cli.convert import convert
from megarl.cli.report import report
from megarl.errors import ConfigError, MegarlError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

ConfigName = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file, or the name of a shipped config.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the config.")
]

# `setup` installs these without their requirements, which include CUDA kernels that need a GPU machine.
_WITHOUT_DEPENDENCIES = ("sglang==1.0.1", "compressed-tensors==0.18.0", "xgrammar==0.2.9")


def _show_version(asked: bool) -> None:
    if asked:
        from megarl.config.distribution import version

        print(f"megarl {version()}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Reinforcement-learning post-training of mixture-of-experts language models."""


@app.command()
def train(config: ConfigName, overrides: Overrides = None) -> None:
    """Train on this machine. The same command again resumes."""
    started = time.time()  # before the imports, so that a STOP written during them counts
    from megarl.cluster.launcher import launch
    from megarl.job.preflight import check_job
    from megarl.job.this_node import check_machine
    from megarl.rundir.folder import RunFolder

    try:
        job = check_job(config, overrides or [], inputs=False)  # rank 0 reads the prompts
    except ConfigError:
        job = check_job(config, overrides or [])  # so that their problems are in the same report
    _warn(check_machine(job, job.ranks))
    raise typer.Exit(launch([config, *(overrides or [])], job.ranks, RunFolder(job.config.run.dir), started))


@app.command()
def plan(
    config: ConfigName,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Check a config, and show its placement, memory, a prompt and its reward. It needs no GPU or weights."""
    from megarl.cli.plan import show_plan
    from megarl.job.plan import make_plan

    found, job = make_plan(config, overrides or [], calls_reward=True)
    if as_json:
        print(json.dumps(dataclasses.asdict(found), indent=2))
        raise typer.Exit(bool(found.errors))
    if job:
        show_plan(found, job)
    _warn(found.warnings)
    if found.errors:
        raise ConfigError(found.errors)


@app.command()
def slurm(
    config: ConfigName,
    overrides: Overrides = None,
    sweep: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Values to try. Repeatable.")
    ] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait, and exit with the tasks' highest code.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the batch script, and submit nothing.")
    ] = False,
) -> None:
    """Submit one run, or one for each point of a sweep, as a Slurm job array."""
    from megarl.cli.slurm import prepare_array, submit_array

    array = prepare_array(config, overrides or [], sweep or [])
    _warn(array.warnings)
    if dry_run:
        print(array.script(), end="")
    else:
        raise typer.Exit(submit_array(array, wait=wait))


@app.command()
def node(config: ConfigName, overrides: Overrides = None) -> None:
    """Offer this machine's GPUs to a run, for its servers."""
    from megarl.cluster.nodes import serve_node
    from megarl.job.preflight import check_job

    serve_node(check_job(config, overrides or [], inputs=False).config)


@app.command("eval")
def evaluate(
    config: ConfigName,
    overrides: Overrides = None,
    watch: Annotated[bool, typer.Option("--watch", help="Evaluate each checkpoint of run.dir.")] = False,
    for_watcher: Annotated[bool, typer.Option("--for-watcher", hidden=True)] = False,
) -> None:
    """Evaluate model.path, which may be a checkpoint, on data.eval."""
    from megarl.cli.evaluate import evaluate_model, watch_run

    if watch:
        watch_run(config, overrides or [])
    else:
        evaluate_model(config, overrides or [], for_watcher=for_watcher)


app.command()(report)
app.command()(convert)


@app.command()
def doctor(
    config: Annotated[
        str | None, typer.Argument(metavar="[CONFIG]", help="Check just what this job needs.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Check this machine and its installation. It exits with 0 if the machine can train."""
    from megarl.doctor.examine import examine

    raise typer.Exit(0 if examine(config, overrides or []) else 1)


@app.command()
def setup() -> None:
    """Add SGLang to an installation with the extra `cpu`."""
    command = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--compile-bytecode"]
    if subprocess.run([*command, "--no-deps", *_WITHOUT_DEPENDENCIES], check=False).returncode:
        raise MegarlError("SGLang could not be installed. Is megarl installed with its extra `cpu`?")


def _warn(warnings: Iterable[str]) -> None:
    from megarl.errors import printable

    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # a prompt may be in any script
    try:
        app()
    except MegarlError as error:
        from megarl.errors import printable

        sys.exit(f"error: {printable(str(error), keep='\n')}")
