"""Loading a model's folder into a learner rank."""

from collections.abc import Iterable
from pathlib import Path

from megarl.boxes import Shard
from megarl.models import Architecture
from megarl.weights.stored import StoredWeights


def load_weights(folder: Path, architecture: Architecture, shards: Iterable[Shard]) -> None:
    """Fill the shards from safetensors or a torch_dist checkpoint, reading only their boxes."""
    StoredWeights(folder, architecture).fill(shards)
