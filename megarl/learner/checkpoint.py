"""The learner's state as one Megatron `torch_dist` checkpoint, which any parallel layout can load."""

import importlib
import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.core import CheckpointingConfig, CheckpointingException
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies.nvrx import NVRX_MIN_VERSION, has_nvrx_async_support
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException, FileSystemReader

from megarl.cluster.peers import Peers
from megarl.config.schema import Config
from megarl.errors import DamagedFile, MegarlError
from megarl.learner.adam_state import adam_tensors
from megarl.learner.checkpoint_writer import StreamingSaveStrategy
from megarl.learner.loss_scale import DynamicLossScaler
from megarl.learner.optimizer import Optimizer, OptimizerProgress
from megarl.learner.shards import CheckpointTensors
from megarl.weights.formats.integrity import check_chunks_together
from megarl.weights.formats.torch_dist import METADATA, read_all_chunks

VERSION = 2
_SINCE_VERSION_2 = {
    "lora.rank": 0,
    "lora.alpha": 0,
    "lora.targets": None,
}  # as every run of version 1 had them
PROGRESS_FILE = "learner.json"


class Checkpointer:
    """Saves and loads the weights and the optimizer in place: each rank its own part, with no gather."""

    def __init__(
        self, tensors: Callable[[], CheckpointTensors], optimizer: Optimizer, config: Config
    ) -> None:
        """`tensors` gives what is saved: the model's weights, or with LoRA only the factors."""
        self._tensors, self._optimizer, lora = tensors, optimizer, config.lora
        # These config keys decide which tensors are saved, so a resumed run must keep their values.
        self._fixed_keys = {
            "learner.freeze": sorted(config.learner.freeze),
            "model.dtype": config.model.dtype,
            "lora.rank": lora.rank,
            "lora.alpha": lora.alpha or lora.rank,
            "lora.targets": lora.targets and sorted(lora.targets),
        }
        self._queue: Any = None
        self._views: dict[bool, dict[str, ShardedTensor]] = {}  # by whether Adam has state

    def take_views(self) -> None:
        """Keep the views that a save needs, since torch makes none of a tensor that has been offloaded."""
        if (stepped := bool(self._optimizer.progress.updates)) not in self._views:
            self._views[stepped] = self._state()

    def save(self, folder: Path, background: bool, readable: Callable[[Tensor], Tensor]) -> None:
        """Write into an existing folder, once the last save is complete. `background` returns early.

        `readable` says where a tensor's values are now, which is in host memory if the learner sleeps.
        """
        self.finish(block=True)
        if background and self._queue is None:
            self._queue = _background_queue()
        progress = self._optimizer.progress
        if dist.get_rank() == 0:
            values = {"version": VERSION, "settings": self._fixed_keys, **asdict(progress)}
            (folder / PROGRESS_FILE).write_text(json.dumps(values, indent=2) + "\n")
        views = self._views.get(bool(progress.updates)) or self._state()
        state = {name: replace(tensor, data=readable(tensor.data)) for name, tensor in views.items()}
        if background:
            # The writer copies what is on a GPU, but would read host tensors while training changes them.
            state = {
                name: replace(tensor, data=tensor.data.clone()) if tensor.data.is_cpu else tensor
                for name, tensor in state.items()
            }
        strategy = StreamingSaveStrategy()
        request = dist_checkpointing.save(state, str(folder), strategy, async_sharded_save=background)
        if background:
            self._queue.schedule_async_request(request)

    def finish(self, block: bool) -> bool:
        """Return whether all background saves are complete. With `block`, wait until they are."""
        if self._queue is None:
            return True
        self._queue.maybe_finalize_async_calls(blocking=block)
        return not self._queue.get_num_unfinalized_calls()

    def load(self, folder: Path) -> None:
        """Overwrite the weights, Adam's state and the optimizer's progress with a checkpoint's."""
        progress = self._read_progress(folder / PROGRESS_FILE)
        _check_whole(folder)
        self._views.clear()
        self._optimizer.restart_at(progress)
        try:
            dist_checkpointing.load(self._state(), str(folder))
        except (CheckpointingException, CheckpointException, KeyError, OSError) as error:
            # Every chunk is whole, so it is the list of them that does not fit the model.
            raise DamagedFile(
                f"cannot load the checkpoint that {folder / METADATA} lists: {error}"
            ) from error
        if not progress.updates:  # no master weights were saved
            for part in self._optimizer.parts:
                part.reload_model_params()

    def _state(self) -> dict[str, ShardedTensor]:
        """Views of all that this rank saves or loads. Each is stored under its `key`, not its name here.

        Megatron's own optimizer state dict is not used. It holds the parameter groups, which depend on the
        parallel layout, and it gives all of torch's AdamW one shared step count.
        """
        weights = self._tensors()
        tensors = [piece for pieces in weights.values() for piece in pieces]
        if self._optimizer.progress.updates:  # Adam has no state before its first update
            tensors += [tensor for part in self._optimizer.parts for tensor in adam_tensors(part, weights)]
        return {f"tensor{index}": tensor for index, tensor in enumerate(tensors)}

    def _read_progress(self, file: Path) -> OptimizerProgress:
        try:
            values = json.loads(file.read_bytes())
            if (version := values.pop("version")) not in (1, VERSION):
                raise MegarlError(
                    f"{file} is of version {version}, and this megarl reads up to version {VERSION}"
                )
            saved = _SINCE_VERSION_2 | values.pop("settings")
            if changed := [key for key, value in self._fixed_keys.items() if saved[key] != value]:
                raise MegarlError(
                    f"{file.parent} was saved with {changed[0]}: {saved[changed[0]]}, which must stay"
                )
            return OptimizerProgress(**values | {"scaler": DynamicLossScaler(**values["scaler"])})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedFile(f"cannot read {file}: {error!r}") from error


def _check_whole(folder: Path) -> None:
    """Raise `DamagedFile` on every rank unless all that Megatron is about to read is as it was written."""
    chunks = read_all_chunks(folder)
    file = folder / METADATA
    try:
        FileSystemReader(folder).read_metadata()  # unlike our reader, it minds the names of classes
        file = folder / "metadata.json"
        CheckpointingConfig(**json.loads(file.read_bytes()))
    except Exception as error:  # a damaged pickle can raise almost anything
        raise DamagedFile(f"{file} is missing or damaged: {error!r}") from error
    assert dist.group.WORLD
    check_chunks_together(chunks, Peers(dist.group.WORLD))


def _background_queue() -> Any:
    if not has_nvrx_async_support():
        raise MegarlError(
            f"saving in the background needs nvidia-resiliency-ext {NVRX_MIN_VERSION} or later: "
            "install it, or set checkpoint.background to false"
        )
    # Each save forks its writer, which ends by itself.
    core = importlib.import_module("nvidia_resiliency_ext.checkpointing.async_ckpt.core")
    return core.AsyncCallsQueue(persistent=False)
