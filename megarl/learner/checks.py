"""Checks that the config's learner can run the model. Preflight runs them, so they import no Megatron."""

import math
from collections.abc import Iterator
from fnmatch import fnmatchcase

from megarl.config.learner import ParallelConfig
from megarl.config.schema import Config
from megarl.learner.lora.checks import lora_problems
from megarl.learner.megatron_fields import megatron_problems
from megarl.learner.prefixes import sharing_needs
from megarl.models.architecture import Architecture
from megarl.models.parallel import fewest_ranks, packed_multiple, stage_ranges

# Transformer Engine's kernels need a GPU. The tests, which have stand-ins for them, add it here.
CPU_BACKENDS = {"torch"}


def layout_problems(config: Config, architecture: Architecture | None, world_size: int) -> list[str]:
    """List every reason why the learner cannot run this model on `world_size` ranks.

    Without an `architecture`, the checks that need one are left out. The `algorithm` section is checked by
    `megarl.algorithms.checks.algorithm_problems`: call both.
    """
    problems = [*_rank_problems(config.parallel, world_size), *_conflict_problems(config)]
    problems += megatron_problems(config.megatron)
    if architecture is not None:
        problems += dict.fromkeys(_size_problems(config.parallel, architecture))
        problems += _stage_problems(config.parallel, architecture.num_layers)
        problems += _first_layer_problems(config.parallel, architecture)
        problems += lora_problems(config, architecture)
        problems += _freeze_problems(config.learner.freeze, architecture)
        if config.learner.share_prefixes:
            problems += [f"learner.share_prefixes needs {x}" for x in sharing_needs(config, architecture)]
        if config.algorithm.aux_loss_coef and not architecture.moe_layers:
            problems.append("algorithm.aux_loss_coef is set, but the model has no router")
    return problems


def _rank_problems(parallel: ParallelConfig, world_size: int) -> Iterator[str]:
    for keys in (("tp", "cp", "pp"), ("etp", "ep", "pp")):
        product = math.prod(getattr(parallel, key) for key in keys)
        if world_size % product:
            yield (
                f"{' x '.join(f'parallel.{key}' for key in keys)} is {product}, which does not divide the "
                f"number of learner ranks, {world_size}; use a multiple of {fewest_ranks(parallel)} ranks"
            )
    if parallel.vpp is not None and (parallel.vpp == 1 or parallel.pp == 1):
        yield "parallel.vpp must be null, or else both it and parallel.pp must be above 1"


def _conflict_problems(config: Config) -> Iterator[str]:
    """Find keys whose values cannot go together, whatever the model."""
    learner, optimizer = config.learner, config.optimizer
    if config.run.device == "cpu":
        if learner.backend not in CPU_BACKENDS:
            yield f"learner.backend: {learner.backend} needs run.device: cuda"
        if learner.kernels != "torch":
            yield f"learner.kernels: {learner.kernels} needs run.device: cuda"
    elif learner.backend == "transformer_engine" and config.model.dtype == "float32":
        yield (
            "model.dtype: float32 on cuda needs learner.backend: torch, since Transformer Engine has no "
            "fused attention for it; or choose bfloat16"
        )
    if learner.backend == "torch" and learner.dispatcher == "deepep":
        yield "learner.dispatcher: deepep needs learner.backend: transformer_engine"
    if learner.backend == "torch" and optimizer.offload:
        yield "optimizer.offload needs learner.backend: transformer_engine"
    if learner.dispatcher == "deepep" and config.parallel.ep * config.parallel.etp == 1:
        yield "learner.dispatcher: deepep needs parallel.ep above 1"
    if learner.backend != "torch" and learner.dispatcher == "deepep" and config.model.dtype != "bfloat16":
        yield "learner.dispatcher: deepep needs model.dtype: bfloat16"
    if learner.overlap_param_gather and not learner.overlap_grad_reduce:
        yield "learner.overlap_param_gather needs learner.overlap_grad_reduce"
    if learner.max_tokens_per_microbatch % (multiple := packed_multiple(config.parallel)):
        yield f"learner.max_tokens_per_microbatch must be a multiple of {multiple}, for parallel.tp and cp"
    if config.algorithm.overlong.tokens > config.rollout.max_new_tokens:
        yield "algorithm.overlong.tokens is above rollout.max_new_tokens"
    if config.algorithm.updates_per_batch > config.rollout.prompts_per_step:
        yield "algorithm.updates_per_batch is above rollout.prompts_per_step"
    if optimizer.decay != "constant" and optimizer.min_lr > optimizer.lr:
        yield "optimizer.min_lr is above optimizer.lr"
    if optimizer.loss_scale.minimum > optimizer.loss_scale.initial:
        yield "optimizer.loss_scale.minimum is above optimizer.loss_scale.initial"


def _size_problems(parallel: ParallelConfig, architecture: Architecture) -> Iterator[str]:
    """Find the model's sizes that the parallel layout does not divide."""
    for block in architecture.distinct_blocks:
        yield from block.learner_problems(parallel)
    for key in ("ep", "etp"):
        if getattr(parallel, key) > 1 and not architecture.moe_layers:
            yield f"parallel.{key} is {getattr(parallel, key)}, but the model has no experts"


def _stage_problems(parallel: ParallelConfig, layers: int) -> Iterator[str]:
    stages, sizes = parallel.pp * (parallel.vpp or 1), parallel.layers_per_stage
    if stages > layers:
        yield f"parallel.pp x parallel.vpp is {stages}, but the model has only {layers} layers"
    elif sizes is not None and (len(sizes), sum(sizes)) != (stages, layers):
        yield f"parallel.layers_per_stage must be {stages} numbers that add up to the model's {layers} layers"


def _first_layer_problems(parallel: ParallelConfig, architecture: Architecture) -> Iterator[str]:
    """Find the pipeline stages that begin with a layer which needs more than the hidden states before it."""
    for stage in stage_ranges(parallel, architecture.num_layers)[1:]:
        for layer in architecture.layers[stage.start : stage.stop][:1]:
            if why := next(filter(None, (block.continues_stage for block in layer)), None):
                yield (
                    f"a pipeline stage cannot begin at layer {stage.start}, which {why}; "
                    "set parallel.layers_per_stage"
                )


def _freeze_problems(patterns: list[str], architecture: Architecture) -> Iterator[str]:
    """Find patterns that match nothing, freeze everything, or split what Megatron trains as one."""
    if not patterns:
        return
    frozen: set[str] = set()
    for pattern in patterns:
        matches = {name for name in architecture.hf_shapes if fnmatchcase(name, pattern)}
        if not matches:
            yield f"learner.freeze: {pattern!r} matches none of the model's tensors"
        frozen |= matches
    layouts = [each for key, each in architecture.megatron_tensors.items() if architecture.is_trained(key)]
    fused = [{part.box.name for part in layout.parts} for layout in layouts]
    if all(names <= frozen for names in fused):
        yield "learner.freeze leaves nothing to train"
    if split := next((names for names in fused if names & frozen and names - frozen), None):
        yield (
            f"learner.freeze matches {min(split & frozen)} but not {min(split - frozen)}; "
            "Megatron keeps them in one tensor"
        )
    # Megatron's linear layer gives a bias no gradient once its weight is frozen.
    biases = {name.replace(".weight", ".bias") for name in frozen} & architecture.hf_shapes.keys()
    if biases - frozen:
        yield f"learner.freeze must also match {min(biases - frozen)}, whose weight it matches"
