"""The learner's state as one Megatron `torch_dist` checkpoint, which any parallel layout can load."""

import importlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.dist_checkpointing.strategies.nvrx import NVRX_MIN_VERSION, has_nvrx_async_support
from megatron.core.models.hybrid.hybrid_model import HybridModel
from torch.distributed.checkpoint import CheckpointException

from megarl.config.schema import Config
from megarl.errors import MegarlError
from megarl.learner.loss_scale import Scaler
from megarl.learner.optimizer import Optimizer, Progress
from megarl.learner.shards import sharded_state

VERSION = 1
PROGRESS_FILE = "learner.json"


class Checkpointer:
    def __init__(self, chunks: list[HybridModel], optimizer: Optimizer, config: Config) -> None:
        self._chunks, self._optimizer = chunks, optimizer
        self._settings = {"learner.freeze": sorted(config.learner.freeze), "model.dtype": config.model.dtype}
        self._queue: Any = None

    def save(self, folder: Path, background: bool) -> None:
        self.finish(block=True)
        if background and self._queue is None:
            self._queue = _background_queue()
        progress = self._optimizer.progress
        if dist.get_rank() == 0:
            values = {"version": VERSION, "settings": self._settings, **asdict(progress)}
            (folder / PROGRESS_FILE).write_text(json.dumps(values, indent=2) + "\n")
        state = self._state(with_adam=progress.updates > 0, loading=False)
        request = dist_checkpointing.save(state, str(folder), async_sharded_save=background)
        if background:
            self._queue.schedule_async_request(request)

    def finish(self, block: bool) -> bool:
        if self._queue is None:
            return True
        self._queue.maybe_finalize_async_calls(blocking=block)
        return not self._queue.get_num_unfinalized_calls()

    def load(self, folder: Path) -> None:
        progress = self._read_progress(folder / PROGRESS_FILE)
        self._optimizer.restart_at(progress)
        template = self._state(with_adam=progress.updates > 0, loading=True)
        try:
            state = dist_checkpointing.load(template, str(folder))
        except (CheckpointingException, CheckpointException, KeyError, OSError) as error:
            raise MegarlError(f"cannot load the checkpoint in {folder}: {error}") from error
        with torch.no_grad():
            for chunk, entries in sharded_state(self._chunks).items():
                for name, entry in entries.items():
                    entry.data.copy_(state[chunk][name])
        for index, part in enumerate(self._optimizer.parts):
            if progress.updates:
                part.load_parameter_state_from_fully_reshardable(state["adam"][index])
            else:
                part.reload_model_params()

    def _state(self, with_adam: bool, loading: bool) -> dict[str, Any]:
        """Only tensors, by the model's keys. Megatron's own optimizer state also holds its parameter
        groups, which depend on the layout, and it gives all of torch's AdamW one shared step count.
        """
        model = sharded_state(self._chunks)
        adam = {}
        # When saving, Adam's state is gathered on the first data-parallel rank alone.
        metadata = {"distrib_optim_fully_reshardable_mem_efficient": True}
        for index, part in enumerate(self._optimizer.parts if with_adam else []):
            adam[index] = part.sharded_param_state_fully_reshardable(model, loading, metadata) or {}
        return {**model, "adam": adam}

    def _read_progress(self, file: Path) -> Progress:
        try:
            values = json.loads(file.read_bytes())
            if (version := values.pop("version")) != VERSION:
                raise MegarlError(f"{file} is of version {version}, and this megarl reads version {VERSION}")
            saved = values.pop("settings")
            if changed := [key for key, value in self._settings.items() if saved[key] != value]:
                raise MegarlError(
                    f"{file.parent} was saved with {changed[0]}: {saved[changed[0]]}, which must stay"
                )
            return Progress(**values | {"scaler": Scaler(**values["scaler"])})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise MegarlError(f"cannot read {file}: {error!r}") from error


def _background_queue() -> Any:
    if not has_nvrx_async_support():
        raise MegarlError(
            f"saving in the background needs nvidia-resiliency-ext {NVRX_MIN_VERSION} or later: "
            "install it, or set checkpoint.background to false"
        )
    # Each save forks its writer, which ends by itself.
    core = importlib.import_module("nvidia_resiliency_ext.checkpointing.async_ckpt.core")
    return core.AsyncCallsQueue(persistent=False)
