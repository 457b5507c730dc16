"""Reading the table of contents of a Megatron `torch_dist` checkpoint, without torch."""

import math
import pickle
from pathlib import Path
from typing import Any

from megarl.errors import MegarlError
from megarl.weights.formats.chunks import Chunk, StoredTensor, check_length, checked_size
from megarl.weights.formats.safetensors import ITEMSIZE

METADATA = ".metadata"
UNTRAINED = "untrained."  # before the Hugging Face name of a tensor that the converter carries along


def is_checkpoint(folder: Path) -> bool:
    return (folder / METADATA).exists() or any(folder.glob("*.distcp"))


def read_tensors(folder: Path, prefixes: tuple[str, ...]) -> dict[str, StoredTensor]:
    """The tensors whose keys begin with one of `prefixes`. Each chunk is an archive from `torch.save`."""
    file = folder / METADATA
    checked_size(file)
    try:
        with file.open("rb") as stream:
            tensors = _tensors(_InertUnpickler(stream).load().state, folder, prefixes)
    except Exception as error:  # a damaged pickle can raise almost anything
        raise MegarlError(f"{file} is not the metadata of a torch_dist checkpoint: {error!r}") from error
    ends: dict[Path, int] = {}
    for key, tensor in tensors.items():
        if sum(math.prod(chunk.shape) for chunk in tensor.chunks) != math.prod(tensor.shape):
            raise MegarlError(f"{file}: the chunks of {key} do not add up to its shape {list(tensor.shape)}")
        for chunk in tensor.chunks:
            ends[chunk.file] = max(ends.get(chunk.file, 0), chunk.offset + chunk.length)
    for data, end in ends.items():
        check_length(data, checked_size(data), end)
    return tensors


def _tensors(metadata: dict[str, Any], folder: Path, prefixes: tuple[str, ...]) -> dict[str, StoredTensor]:
    places = {
        (index.state["fqn"], index.state.get("offset")): place.state
        for index, place in metadata["storage_data"].items()
    }
    tensors = {}
    for key, entry in metadata["state_dict_metadata"].items():
        if not key.startswith(prefixes) or "chunks" not in entry.state or key.endswith("_extra_state"):
            continue
        chunks = []
        for chunk in entry.state["chunks"]:
            start, shape = chunk.state["offsets"], chunk.state["sizes"]
            place = places[key, start]
            file = folder / Path(place["relative_path"]).name
            chunks.append(Chunk(start, shape, file, place["offset"], place["length"]))
        tensors[key] = StoredTensor(str(entry.state["properties"].state[0]), entry.state["size"], chunks)
    return tensors


class _Inert:
    """Stands in for an object of any class, and only keeps its state."""

    state: Any = {}

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def append(self, item: object) -> None:
        pass


class _InertUnpickler(pickle.Unpickler):
    """The metadata is a pickle. This imports and calls nothing that it names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name == "Size":
            return tuple
        return name if module == "torch" and name in ITEMSIZE else _Inert
