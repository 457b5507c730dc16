"""Preflight: all that can be found wrong with a run before a process is started or a weight is read."""

import contextlib
import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from omegaconf import OmegaConf

from megarl.agents.checks import agent_problems
from megarl.algorithms.checks import algorithm_problems
from megarl.checkpoint.manifest import RUN_STATE
from megarl.cluster.checks import cluster_problems
from megarl.cluster.colocation import colocation_problems
from megarl.config.files import find_config, read_values
from megarl.config.plugins import callable_problems, import_object
from megarl.config.schema import Config
from megarl.config.validation import validate
from megarl.data.checks import file_warnings, leak_warnings, row_problems
from megarl.data.dataset import PromptDataset, held_out_prompts, training_prompts
from megarl.data.files import PromptFile
from megarl.errors import ConfigError, MegarlError
from megarl.examples import example_folder
from megarl.job.teachers import teacher_problems
from megarl.learner.checks import layout_problems
from megarl.learner.megatron_combinations import combination_problems
from megarl.models import Architecture, read_architecture
from megarl.models.parallel import fewest_ranks
from megarl.monitor.trackers import tracker_problems
from megarl.rewards.checks import reward_problems
from megarl.rollout.checks import rollout_problems
from megarl.rundir.checkpoints import CheckpointStore
from megarl.rundir.folder import RunFolder
from megarl.sampling.tokenizer import runs_own_code
from megarl.weights.catalog import fp8_block
from megarl.weights.source import resolve_model

OmegaConf.register_resolver("example", lambda name: str(example_folder(name)), replace=True)


@dataclass(frozen=True)
class Job:
    """A config that has passed preflight, with its model and its number of learner ranks."""

    config: Config
    architecture: Architecture
    ranks: int
    warnings: Sequence[str] = ()  # about inputs that are doubtful, but that the user may mean


def check_job(
    name: str,
    overrides: Sequence[str],
    ranks: int | None = None,
    *,
    inputs: bool = True,
    learner: bool = True,
) -> Job:
    """Read and check a config. Raises one `ConfigError` with every problem.

    `inputs` also reads the prompts and the user's code. Without `learner`, as in `megarl eval`, the keys
    that only Megatron reads are not checked.
    """
    values, problems = read_values(find_config(name), overrides)
    validated = validate(values)
    problems += validated.problems
    config = validated.config
    if config is None:
        raise ConfigError(problems)

    found: list[str] = []
    if config.run.epochs and learner:
        with _noting(found, "data.train"):
            config = _with_steps_counted(config, config.run.epochs)
    architecture = None
    with _noting(found, "model.path"):
        model = resolve_model(config.model.path, weights=False)
        architecture = read_architecture(model)
        runs_own_code(config.model, model)
        fp8_block(model)  # refuses any other quantisation
    ranks = ranks or config.cluster.learner_ranks or fewest_ranks(config.parallel)
    if learner:
        found += layout_problems(config, architecture, ranks)
        found += combination_problems(config, architecture) if architecture else []
    found += algorithm_problems(config.algorithm) + rollout_problems(config, architecture)
    found += cluster_problems(config.cluster, config.rollout.servers, config.checkpoint)
    found += config.sync.problems_on(config.run.device) + colocation_problems(config)
    found += teacher_problems(config, architecture, tokenizers=inputs) if architecture and learner else []
    found += _run_problems(config) if learner else []
    warnings: list[str] = []
    if inputs:
        found += _input_problems(config, warnings)
    # A misspelt or mistyped key was checked with its default value, so a problem that names it would mislead.
    problems += [problem for problem in found if not any(key in problem for key in validated.doubtful)]
    if problems:
        raise ConfigError(problems)
    assert architecture is not None
    return Job(config, architecture, ranks, warnings)


def _with_steps_counted(config: Config, epochs: float) -> Config:
    steps = math.ceil(round(epochs * len(training_prompts(config.data)) / config.rollout.prompts_per_step, 6))
    return config.model_copy(update={"run": config.run.model_copy(update={"steps": max(steps, 1)})})


def _run_problems(config: Config) -> Iterator[str]:
    """Check what the run branches from, and what it exports."""
    parent, export = config.run.branch_from, config.export
    has_own = CheckpointStore(RunFolder(config.run.dir).checkpoints, config.checkpoint.keep).complete()
    if parent and not has_own and not (Path(parent).expanduser() / RUN_STATE).is_dir():
        yield f"run.branch_from: {parent} is not a run's checkpoint, such as runs/a/checkpoints/step_000050"
    if export.keep and not export.every:
        yield "export.keep needs export.every"
    if "eval/" in (export.best or "") and (config.data.eval is None or not config.eval.in_run):
        yield f"export.best: {export.best} needs data.eval, and eval.in_run"
    for name in config.data.eval if isinstance(config.data.eval, dict) else ():
        if (own := config.for_set(name).eval).samples > 1 and own.temperature == 0:
            yield f"data.eval.{name}: samples above 1 needs a temperature above 0"


def _input_problems(config: Config, warnings: list[str]) -> list[str]:
    """Read the prompts and the user's code, and return what is wrong. What is doubtful joins `warnings`."""
    problems: list[str] = []
    train = None
    held_out: dict[str, PromptDataset] = {}
    with _noting(problems, "data.train"):
        train = training_prompts(config.data)
    with _noting(problems, "data.eval"):
        held_out = held_out_prompts(config.data)
    files = [file for prompts in (train, *held_out.values()) if prompts for file in prompts.files]
    warnings += file_warnings(files)
    if train:
        warnings += leak_warnings(train, held_out, by_prompt=not config.agent.enabled)
    rows = [f"data: {problem}" for problem in row_problems(files, for_agent=config.agent.enabled)]
    if config.sft and train:
        lacking = (file.lacks_label() for file in train.files if not file.has_answers)
        rows += [
            f"data.train: sft needs an answer or a label in each row, but {where}"
            for where in lacking
            if where
        ]
    # A resume needs the same rows, so a run that has a checkpoint cannot mend them.
    if CheckpointStore(RunFolder(config.run.dir).checkpoints, config.checkpoint.keep).complete():
        warnings += rows
    else:
        problems += rows
    return problems + user_code_problems(config, files)


@contextlib.contextmanager
def _noting(problems: list[str], key: str) -> Iterator[None]:
    """Turn a `MegarlError` in the block into one more problem with the config key `key`."""
    try:
        yield
    except MegarlError as error:
        problems.append(f"{key}: {error}")


def user_code_problems(config: Config, files: list[PromptFile]) -> list[str]:
    """Check the code that the config names: rewards, trackers, the agent, the filter and the buffer."""
    problems = reward_problems(config.reward, files) + tracker_problems(config.monitor)
    problems += agent_problems(config, files)
    for key, path in (("filter.function", config.filter.function), ("rollout.buffer", config.rollout.buffer)):
        problems += callable_problems(key, path) if path else []
    if path := config.rollout.function:
        problems += callable_problems("rollout.function", path) or _rollout_function_problems(path)
    return problems


def _rollout_function_problems(path: str) -> list[str]:
    function = import_object(path)
    with contextlib.suppress(TypeError, ValueError):
        inspect.signature(function).bind("episode", "row")
        if inspect.iscoroutinefunction(function):
            return []
    return [f"rollout.function: {path} must be an async function of (episode, row)"]
