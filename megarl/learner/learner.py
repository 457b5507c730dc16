"""One rank of the learner, which turns batches into updates of its weights.

A step takes a `Batch` of one or more updates, each a list of micro-batches:

    for each update, before any weight changes:
        pad the micro-batches, and take this rank's share     inputs.py, token_layout.py
        compute proximal and reference logprobs, if needed    pipeline.py, head.py
    for each update:
        forward, with the rollout's routes replayed           pipeline.py, router.py
        loss and backward                                     head.py, loss_scale.py
        clip the gradient, and step AdamW                     optimizer.py
"""

import math
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from megarl.algorithms.checks import algorithm_problems
from megarl.algorithms.losses import LOSSES
from megarl.config.learner import ParallelConfig
from megarl.config.schema import Config, RunConfig
from megarl.errors import ConfigError
from megarl.learner import pipeline
from megarl.learner.checkpoint import Checkpointer
from megarl.learner.checks import layout_problems
from megarl.learner.head import LMHead
from megarl.learner.inputs import Inputs, prepare
from megarl.learner.lora.adapters import Adapters
from megarl.learner.loss_scale import LossWeights
from megarl.learner.lr_schedule import learning_rate
from megarl.learner.metrics import MetricAccumulator
from megarl.learner.model import Load, build_chunks, data_parallel, freeze
from megarl.learner.offload import Offload
from megarl.learner.optimizer import Optimizer
from megarl.learner.prefixes import shares_prefixes
from megarl.learner.router import Router
from megarl.learner.shards import checkpoint_tensors, weight_shards
from megarl.learner.throughput import ThroughputMeter
from megarl.models import Architecture
from megarl.models.boxes import Shard
from megarl.models.parallel import batch_layout
from megarl.records import Batch, Metrics, Resident, Update


class Learner:
    """This rank's part of the policy and its optimizer.

    Every rank of torch.distributed's default group builds one. Its methods are collective: all ranks call
    them together.
    """

    def __init__(self, config: Config, architecture: Architecture, load: Load) -> None:
        """Set up Megatron's groups and build the model. `load` fills shards from the model's files."""
        ranks = dist.get_world_size()
        if problems := layout_problems(config, architecture, ranks) + algorithm_problems(config.algorithm):
            raise ConfigError(problems)
        self._config, self._architecture = config, architecture
        self._device = _join_groups(config.parallel, config.run, config.cluster.timeout)
        max_tokens, updates = config.learner.max_tokens_per_microbatch, config.algorithm.updates_per_batch
        layout = batch_layout(config.parallel, architecture, ranks, max_tokens=max_tokens, updates=updates)
        self.layout = replace(layout, share_prefixes=shares_prefixes(config, architecture))
        self.data_rank: int = parallel_state.get_data_parallel_rank()
        self.stage: int = parallel_state.get_pipeline_model_parallel_rank()

        self._chunks = build_chunks(config, architecture, load, self._device)
        freeze(self._chunks, architecture, config.learner.freeze)
        self._adapters = Adapters(self._chunks, architecture, config.lora, config.run.seed)
        self._models = data_parallel(self._chunks, config.learner)
        self._optimizer = Optimizer(
            self._models, config.optimizer, config.learner, config.model.dtype, self._device
        )
        self._shards = weight_shards(self._chunks, architecture)
        self._factors = self._adapters.shards()
        modules = (module for chunk in self._chunks for module in chunk.modules())
        self._routers = [module for module in modules if isinstance(module, Router)]
        copied = config.algorithm.kl_coef and not config.lora.rank  # with LoRA it is the model's own base
        reference = build_chunks(config, architecture, load, self._device) if copied else []
        self._reference = [chunk.requires_grad_(False).eval() for chunk in reference]
        self._head = LMHead(
            architecture, config.algorithm, config.learner, 1.0 if config.sft else config.rollout.temperature
        )
        self._meter = ThroughputMeter(architecture, config.learner.peak_tflops, self._device)
        self._offload = Offload(self._models, self._reference, self._optimizer, self._device)
        saved = (
            self._adapters.checkpoint_tensors
            if config.lora.rank
            else partial(checkpoint_tensors, self._chunks)
        )
        self._checkpointer = Checkpointer(saved, self._optimizer, config)

    def shards(self) -> list[Shard]:
        """Live views of this rank's weights and persistent buffers: the same boxes on every call.

        While the learner sleeps, they are views of the copies in host memory.
        """
        if self._offload.resident >= Resident.WEIGHTS:
            return self._shards
        return [Shard(box, self._offload.readable(view)) for box, view in self._shards]

    @property
    def shard_groups(self) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
        """The ranks among which a dense matrix is divided, and those that divide an expert's."""
        dense = parallel_state.get_tensor_model_parallel_group()
        return dense, parallel_state.get_expert_tensor_parallel_group()

    def factors(self) -> list[Shard]:
        """The same for LoRA's factors, as boxes of a checkpoint's tensors. `shards` has them merged."""
        return [Shard(box, self._offload.readable(view)) for box, view in self._factors]

    def keep(self, resident: Resident) -> None:
        """Sleep or wake, so as to hold just this much on the device. `step` and `load` need everything."""
        if self._offload.resident is Resident.EVERYTHING:
            self._checkpointer.take_views()
        self._offload.keep(resident)

    def step(self, batch: Batch, step: int) -> Metrics:
        """Train on this rank's part of a batch. All ranks get the same metrics."""
        start, progress = time.perf_counter(), self._optimizer.progress
        accumulator = MetricAccumulator(
            self._architecture, self._device, self._config.algorithm.loss not in LOSSES
        )
        lr = learning_rate(progress.steps, self._config.optimizer, self._config.run.steps)
        scale = progress.scaler.scale
        # Skip updates with nothing to train. `loss_tokens` counts over all ranks, so all skip the same.
        updates = [update for update in batch.updates if update.loss_tokens]
        inputs = [self._prepare(update, first=not index) for index, update in enumerate(updates)]
        if self._config.algorithm.kl_coef:
            self._add_reference_logprobs(inputs)
        norms, prepared = [], time.perf_counter()
        for index, update in enumerate(updates):
            self._add_gradients(update, inputs[index], accumulator, first=not index)
            norms.append(self._optimizer.update(lr, step))
            if self._config.lora.rank or index == len(updates) - 1:
                self._optimizer.gather_weights()
                self._adapters.merge()
        computed = time.perf_counter()

        applied = [norm for norm in norms if math.isfinite(norm)]
        progress.steps += bool(applied)
        metrics = accumulator.metrics() | {
            "train/grad_norm": statistics.fmean(applied or norms or [0.0]),
            "train/lr": lr,
            "train/skipped_updates": float(len(batch.updates) - len(applied)),
        }
        if self._config.model.dtype == "float16":
            metrics["train/loss_scale"] = scale
        return metrics | self._meter.metrics(batch, time.perf_counter() - start, computed - prepared)

    def mean_loss(self, batch: Batch) -> float:
        """The mean cross-entropy of a batch's loss tokens. It changes nothing, and all ranks get the same."""
        [update], total = batch.updates, torch.zeros((), dtype=torch.float64, device=self._device)
        for logprobs in pipeline.forward(
            self._models, self._prepare(update, first=True), self._head.full_logprobs
        ):
            total -= logprobs.sum(dtype=torch.float64)
        dist.all_reduce(total)
        return float(total) / self._config.parallel.tp / update.loss_tokens  # TP ranks have the same tokens

    def save(self, folder: Path, background: bool = False) -> None:
        """Write the weights and the optimizer into an existing folder.

        With `background` training may go on at once, and the folder is whole when `finish_save` says so.
        """
        self._checkpointer.save(folder, background, self._offload.readable)

    def finish_save(self, block: bool) -> bool:
        """Whether all saves are complete. All ranks get the same answer."""
        return self._checkpointer.finish(block)

    def load(self, folder: Path) -> None:
        """Continue from what `save` wrote, under this or any other parallel layout."""
        self._checkpointer.load(folder)
        self._adapters.merge()

    def _prepare(self, update: Update, first: bool) -> list[Inputs]:
        """Prepare an update's micro-batches, and the logprobs that are taken before any weight changes."""
        layers = [self._architecture.moe_layers[index] for index in self.layout.stage_layers[self.stage]]
        replay, backend = self._config.rollout.replay_routes, self._config.learner.backend
        inputs = [
            prepare(
                each,
                self._config.parallel,
                self._architecture,
                layers,
                self._device,
                replay_routes=replay,
                backend=backend,
            )
            for each in update.microbatches
        ]
        if self._config.algorithm.proximal == "rollout":
            for each in inputs:
                each.targets.proximal_logprobs = each.targets.rollout_logprobs
        elif not first:  # the first update's own forward pass is the proximal policy's
            for index, logprobs in enumerate(pipeline.forward(self._models, inputs, self._head.logprobs)):
                inputs[index].targets.proximal_logprobs = logprobs
        return inputs

    def _add_reference_logprobs(self, updates: list[list[Inputs]]) -> None:
        """The reference model is a copy of the first weights, or the model with its adapters off."""
        with self._adapters.switched_off():
            for inputs in updates:  # it chooses its own experts, so nothing is replayed
                unrouted = [replace(each, packed=replace(each.packed, routes=None)) for each in inputs]
                found = pipeline.forward(self._reference or self._models, unrouted, self._head.full_logprobs)
                for index, logprobs in enumerate(found):
                    inputs[index].targets.reference_logprobs = logprobs

    def _add_gradients(
        self, update: Update, inputs: list[Inputs], accumulator: MetricAccumulator, first: bool
    ) -> None:
        """Compute one update's gradient: forward and backward over its micro-batches, summed over ranks."""
        scale = self._optimizer.progress.scaler.scale
        factors = LossWeights(self._config.algorithm, self._config.rollout.max_new_tokens, update, scale)
        megatron_config = self._chunks[0].config  # all chunks share it
        megatron_config.moe_grad_scale_func = partial(
            torch.full, (1,), factors.aux_weight, device=self._device
        )
        # `train/loss` is a mean over updates. Count this one once; the heads add their shares uncounted.
        if dist.get_rank() == 0:
            accumulator.add("loss", torch.zeros((), device=self._device))
        self._optimizer.zero_gradients()
        for router in self._routers:
            router.accumulator = accumulator
        pipeline.forward_backward(self._models, inputs, partial(self._head.loss, factors, accumulator, first))
        for router in self._routers:
            router.accumulator = None


def _join_groups(parallel: ParallelConfig, run: RunConfig, timeout: float) -> torch.device:
    """Set up Megatron's process groups and random states, and return this rank's device."""
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vpp,
        context_parallel_size=parallel.cp,
        expert_model_parallel_size=parallel.ep,
        expert_tensor_parallel_size=parallel.etp,
        distributed_timeout_minutes=timeout / 60,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(run.seed)  # recomputation saves these states
    if run.device == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())
