"""What `megarl plan` prints: a `Plan` as a few lines and a table."""

import math
from dataclasses import astuple, fields

from rich.console import Console
from rich.table import Table

from megarl.errors import printable
from megarl.job.plan import Plan
from megarl.job.preflight import Job
from megarl.planning.fit import gpu_headroom
from megarl.planning.memory import RankMemory
from megarl.rewards.scores import Score


def show_plan(plan: Plan, job: Job) -> None:
    """Print a plan's figures, the memory of each pipeline stage, and the first prompt."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    config, servers = job.config, job.config.rollout.servers
    weights = sum(map(math.prod, job.architecture.hf_shapes.values()))
    console.print(
        printable(f"Model      {config.model.path}: {job.architecture.family}, {weights:,} weights")
    )
    sizes = ", ".join(f"{key} {getattr(config.parallel, key)}" for key in ("tp", "pp", "cp", "ep", "etp"))
    data = job.ranks // (config.parallel.tp * config.parallel.pp * config.parallel.cp)
    console.print(f"Learner    {job.ranks} ranks ({sizes}, dp {data})")
    started = (
        f"{servers.count} of tp {servers.tp}, ep {servers.ep}" if not servers.urls else "started elsewhere"
    )
    if config.generates:
        console.print(f"Servers    {started}; {_size(plan.server_weight_bytes)} of weights on each rank")
        console.print(f"Sync       {_size(plan.sync_bytes)} each time ({config.sync.transport}, if dense)")
    for name, size in plan.teacher_weight_bytes.items():
        own = config.own_servers[name]
        console.print(f"{name.title():10} {own.count} of tp {own.tp}; {_size(size)} of weights on each rank")
    console.print(f"Placement  {_placement(plan, job)}")
    if plan.placement:
        console.print(f"Host       up to {_size(plan.host_bytes)} of tensors in a node's memory")
    # A new checkpoint is complete before the oldest is removed.
    on_disk = _size(plan.checkpoint_bytes * (config.checkpoint.keep + 1))
    console.print(f"Checkpoint {_size(plan.checkpoint_bytes)}; up to {on_disk} on disk")
    if plan.mean_length and not config.sft:
        at = f"at a mean length of {plan.mean_length:,}"
        holds = f"a server holds {plan.server_tokens:,} tokens; " if not servers.urls else ""
        console.print(f"KV cache   {holds}a step needs {plan.step_tokens:,} on each server, {at}")
        console.print(f"Pipeline   idle for {plan.pipeline_idle:.0%} of a step, {at}")
    console.print()

    table = Table("stage", *(part.name for part in fields(RankMemory)), "total", box=None, pad_edge=False)
    for stage, memory in enumerate(plan.learner_bytes):
        table.add_row(str(stage), *map(_size, astuple(memory)), _size(memory.total))
    console.print("Memory of one learner rank (activations are an estimate)")
    console.print(table)
    if plan.phase_bytes:
        table = Table("phase", "learner", "server", "total", box=None, pad_edge=False)
        for name, phase in plan.phase_bytes.items():
            table.add_row(name, *map(_size, (*astuple(phase), phase.total)))
        console.print("\nPeak of each phase on a shared GPU (what a sleeping role keeps is an estimate)")
        console.print(table)
    if plan.gpu_bytes:
        headroom = _size(gpu_headroom(plan.gpu_bytes))
        console.print(f"A GPU has {_size(plan.gpu_bytes)}, of which {headroom} is kept as headroom")

    console.print(f"\nLength     {config.run.steps:,} steps; an epoch has {plan.steps_per_epoch:,.1f}")
    for trial in plan.reward_trials:
        scores = (
            f"{_scored(trial.right)} for {trial.response!r:.40}, {_scored(trial.wrong)} for a wrong answer"
        )
        console.print(printable(f"Reward     prompt {trial.prompt_id!r}: {scores}"))
    if config.agent.enabled:
        console.print(f"\nPrompts    {plan.prompts:,}, from which the agent makes its own messages")
        return
    too_long = f"{plan.prompts_too_long:,} of {plan.prompts_measured:,} measured are too long"
    console.print(f"\nPrompts    {plan.prompts:,}; {too_long}. The first, as the model sees it:")
    console.print(printable(plan.example_prompt, keep="\n"), style="cyan")


def _scored(score: Score) -> str:
    parts = ", ".join(f"{name} {value:g}" for name, value in score.parts.items())
    return score.status if score.value is None else f"{score.value:g}" + (f" ({parts})" if parts else "")


def _placement(plan: Plan, job: Job) -> str:
    if (place := plan.placement) is None:
        return "none fits"
    unit = "GPUs" if job.config.run.device == "cuda" else "ranks"
    learner = f"learner on {place.learner_nodes} node(s), {place.ranks_per_node} {unit} each"
    if not job.config.own_servers:
        return learner
    if job.config.cluster.colocate:
        return f"{learner}; servers take turns with it"
    return f"{learner}; servers " + (f"on {place.server_nodes} more" if place.server_nodes else "beside it")


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}" if count else "0"
