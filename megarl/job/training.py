"""Building the learner and the loop's other parts on one rank, and running the loop."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

from megarl.algorithms.losses import LOSSES
from megarl.checkpoint.manager import CheckpointManager, ResumePoint
from megarl.checkpoint.timers import Timer
from megarl.cluster.launcher import end_start_up
from megarl.cluster.ranks import Ranks
from megarl.cluster.turns import GpuTurns
from megarl.config.schema import Config
from megarl.config.section import Every
from megarl.cpu.compiler import skip_compiler
from megarl.inference.sglang_flags import server_ranks
from megarl.job.exports import Exports
from megarl.job.preflight import Job
from megarl.models import Architecture
from megarl.models.boxes import Shard
from megarl.models.fp8 import Fp8Tensors, scale_name
from megarl.models.lora import adapted_layers
from megarl.monitor.monitor import Monitor
from megarl.processes.startup import heavy_imports, hidden_packages
from megarl.records import Metrics
from megarl.rundir.checkpoints import CheckpointStore
from megarl.rundir.folder import RunFolder
from megarl.sampling.limits import replays_routes
from megarl.weights.adapter import export_adapter
from megarl.weights.export import export_model
from megarl.weights.quantise import Quantiser
from megarl.weights.stored import load_weights
from megarl.weights.sync.weight_sync import WeightSync


def import_learner(config: Config) -> None:
    """Import Megatron and the learner for this job's device. Nothing else may import Megatron before."""
    with heavy_imports(), hidden_packages("wandb"):  # Megatron would import it, and never use it
        if config.run.device == "cpu":
            from megarl.cpu.megatron import install

            if config.algorithm.loss in LOSSES:  # the user's own may use any part of torch
                skip_compiler()
            install()
        import megarl.learner.learner  # noqa: F401


def train(
    job: Job,
    ranks: Ranks,
    folder: RunFolder,
    monitor: Monitor,
    store: CheckpointStore,
    resume_point: ResumePoint,
) -> None:
    """After `import_learner`: load the learner, connect it to the rollout side, and run the loop."""
    config, architecture, model = job.config, job.architecture, resume_point.model
    with monitor.phase("load"):
        from megarl.job.held_out_loss import HeldOutLoss
        from megarl.learner.learner import Learner
        from megarl.loop import Loop
        from megarl.rollout.client import BatchShard, RolloutClient

        load = functools.partial(load_weights, model, architecture, ranks=ranks)
        learner = Learner(config, architecture, load)
    served: Callable[[], list[Shard]] = learner.shards
    if config.rollout.servers.quantization:
        quantised = Fp8Tensors(architecture, server_ranks(config.rollout.servers))
        served = Quantiser(architecture, quantised, learner.shards, ranks, learner.shard_groups)
    weight_sync = WeightSync(
        config.sync,
        architecture,
        served,
        ranks.group,
        host=ranks.host,
        source=model,
        scratch=folder.sync,
        replays_routes=replays_routes(config.rollout, architecture),
        changing=_changing(config, architecture),
    )

    def export() -> None:
        export_model(model, folder.hf, architecture, learner.shards(), ranks.group)
        if config.lora.rank:
            export_adapter(
                folder.adapter, config.model.path, architecture, config.lora, learner.factors(), ranks
            )

    def keep(dest: Path, record: Metrics) -> None:
        export_model(model, dest, architecture, learner.shards(), ranks.group, record=record)

    rollouts = RolloutClient(
        ranks,
        BatchShard(learner.layout, learner.data_rank, learner.stage),
        lambda status: monitor.rollout_status(status.summary, status.notices),
    )
    turns = GpuTurns(learner, rollouts, ranks.barrier, colocated=config.cluster.colocate and config.generates)
    evaluator = (
        HeldOutLoss(rollouts, learner.mean_loss, turns.wake_learner, config.generates)
        if config.sft
        else rollouts
    )
    with monitor.phase("servers"):
        turns.wake_servers()  # colocated ones start only now, with the learner out of their way
        rollouts.wait_for_servers(folder.stop_requested)
    if obeys_stop(ranks, folder, monitor, resume_point.step):
        return
    loop = Loop(
        batches=rollouts,
        learner=learner,
        servers=rollouts,
        weight_sync=weight_sync,
        turns=turns,
        evaluator=evaluator if config.data.eval is not None and config.eval.in_run else None,
        export=export,
        exports=Exports(config.export, folder.exports, ranks, keep),
        steps=config.run.steps,
        max_logprob_gap=None if config.sft else config.sync.max_logprob_gap,
        dump_samples=config.monitor.dump_samples,
        eval_timer=Timer(config.eval.every),
        checkpoint_timer=Timer(config.checkpoint.every),
        export_timer=Timer(config.export.every or Every()),
        checkpoints=CheckpointManager(
            config.checkpoint, config.model.dtype, ranks, store, resume_point, learner, rollouts
        ),
        ranks=ranks,
        folder=folder,
        monitor=monitor,
    )
    with contextlib.closing(weight_sync):
        step = loop.restore()
        with monitor.recording(config):
            end_start_up()
            loop.run(step)
    if config.export.best and not (folder.exports / "best").exists():
        monitor.warn(f"there is no best model, as no step has had the metric {config.export.best}")


def _changing(config: Config, architecture: Architecture) -> frozenset[str] | None:
    """With LoRA, the only tensors that a server needs again. A colocated one wakes with none."""
    if not config.lora.rank or config.cluster.colocate:
        return None
    names = [name for layer in adapted_layers(architecture, config.lora).values() for name in layer.slots]
    return frozenset([*names, *map(scale_name, names)])


def obeys_stop(ranks: Ranks, folder: RunFolder, monitor: Monitor, step: int) -> bool:
    """Between two stages of start-up, take a request to stop if there is one. There is nothing to save."""
    if stops := ranks.run_on_rank0(folder.take_stop_request):
        monitor.stopped(step)
    return stops
