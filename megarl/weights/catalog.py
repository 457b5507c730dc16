"""Which stored tensor holds which of a model's weights, checked against the model's architecture."""

import json
import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megarl.errors import MegarlError, abbreviate
from megarl.models import Architecture, TensorLayout
from megarl.models.boxes import Box
from megarl.weights.formats import safetensors, torch_dist
from megarl.weights.formats.chunks import FLOATS, FP8, POWER_OF_TWO, StoredTensor
from megarl.weights.formats.mxfp4 import Mxfp4Tensor, take_fp4_matrices, take_mxfp4

_MODEL_KEYS = ("embedding.", "decoder.", "output_layer.", torch_dist.UNTRAINED)
_PADDED_KEYS = ("embedding.word_embeddings.weight", "output_layer.weight")
_SCALE = "_scale_inv"
_SUPPORTED = "the only quantisation supported is block-wise FP8 or MXFP4"


@dataclass
class Catalog:
    """The table of contents of a model's folder. It comes from headers alone, so it needs no torch.

    A stored name is a tensor's key in the files. It differs from the Hugging Face name where the files fuse
    several weights into one tensor, or split one among several, as Megatron's do.
    """

    megatron: bool  # a torch_dist checkpoint; otherwise safetensors
    tensors: dict[str, StoredTensor]  # by stored name
    places: dict[str, tuple[str, ...]] = field(default_factory=dict)  # Hugging Face name -> stored names
    # The shapes of tensors that megarl carries but does not train, by Hugging Face name.
    untrained: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # By stored name, how a tensor is put together, unless it is one whole weight.
    layouts: dict[str, TensorLayout] = field(default_factory=dict)
    scales: dict[str, StoredTensor] = field(default_factory=dict)  # of FP8 tensors, by stored name
    block: tuple[int, ...] = ()  # the shape of a block of FP8 elements that share a scale
    dequantised: str = "bfloat16"  # the type that FP8 tensors stand for
    mxfp4: dict[str, Mxfp4Tensor] = field(default_factory=dict)  # by the name under which `tensors` lists it


def read_catalog(folder: Path, architecture: Architecture) -> Catalog:
    """Read a folder's headers. Raises unless it holds just the weights that `architecture` calls for."""
    if torch_dist.is_checkpoint(folder):
        catalog = Catalog(True, torch_dist.read_tensors(folder, _MODEL_KEYS))
        if any(key.endswith(".lora_a") for key in catalog.tensors):
            raise MegarlError(f"{folder} holds only a LoRA adapter, and is not a model; use its run's hf/")
    else:
        catalog = Catalog(False, safetensors.read_tensors(folder))
        head, embedding = architecture.names.head, architecture.names.embedding
        if architecture.tied and embedding not in catalog.tensors and head in catalog.tensors:
            # Of two tied tensors, safetensors' `save_model` keeps the one whose name sorts first.
            catalog.tensors[embedding] = catalog.tensors.pop(head)
        _separate_scales(catalog, folder)
    found: Counter[str] = Counter()  # elements, by Hugging Face name
    unknown = [key for key in catalog.tensors if not _place(catalog, key, architecture, found)]
    missing = _missing(catalog, architecture, found)
    problems = [f"lacks {abbreviate(missing)}"] if missing else []
    if unknown:
        problems.append(f"holds {abbreviate(unknown)}, for which its config.json has no place")
    if problems:
        raise MegarlError(f"{folder} {'; and '.join(problems)}")
    return catalog


def _place(catalog: Catalog, key: str, architecture: Architecture, found: Counter[str]) -> bool:
    """Record what a stored tensor holds, and count its elements. False if the model has no place for it."""
    tensor = catalog.tensors[key]
    untrained = key.startswith(torch_dist.UNTRAINED) if catalog.megatron else architecture.ignored(key)
    layouts = architecture.megatron_tensors if catalog.megatron else architecture.spellings
    if layout := layouts.get(key):
        _check(key, tensor, layout.shape, catalog)
        catalog.layouts[key] = layout
        boxes = [part.box for part in layout.parts]
    elif not catalog.megatron and key in architecture.hf_shapes:
        _check(key, tensor, architecture.hf_shapes[key], catalog)
        boxes = [Box.whole(key, tensor.shape)]
    elif untrained:
        name = key.removeprefix(torch_dist.UNTRAINED)
        boxes = [Box.whole(name, tensor.shape)]
        catalog.untrained[name] = tensor.shape
    else:
        return False
    for name in {box.name for box in boxes}:
        catalog.places[name] = (*catalog.places.get(name, ()), key)
    for box in boxes:
        found[box.name] += box.numel
    return True


def _missing(catalog: Catalog, architecture: Architecture, found: Counter[str]) -> list[str]:
    """The weights that the files lack, in whole or in part. Raises if they hold one twice."""
    missing = []
    for name, shape in architecture.hf_shapes.items():
        if found[name] > math.prod(shape):
            # A tensor under the weight's own name holds all of it, and so repeats any other.
            first, *_, last = sorted(catalog.places[name], key=name.__ne__)
            raise MegarlError(f"{catalog.tensors[last].chunks[0].file}: {last} and {first} both hold {name}")
        if found[name] < math.prod(shape):
            missing.append(f"part of {name}" if found[name] else name)
    return missing


def _check(key: str, tensor: StoredTensor, shape: tuple[int, ...], catalog: Catalog) -> None:
    where = f"{tensor.chunks[0].file}: {key}" if tensor.chunks else key
    # Megatron pads the vocabulary so that it divides among tensor-parallel ranks.
    padded = key in _PADDED_KEYS and tensor.shape[1:] == shape[1:] and tensor.shape[0] > shape[0]
    if tensor.shape != shape and not padded:
        raise MegarlError(
            f"{where} has the shape {list(tensor.shape)}, but config.json makes it {list(shape)}"
        )
    is_table = key.endswith("tid2eid") and tensor.dtype in ("int32", "int64")
    if tensor.dtype not in FLOATS and key not in catalog.scales and not is_table:
        raise MegarlError(f"{where} is {tensor.dtype}; {_SUPPORTED}")


def fp8_block(folder: Path, *, required: bool = False) -> tuple[int, ...]:
    """The shape of an FP8 block, or () if config.json names MXFP4 or no quantisation. Others are refused."""
    settings = _read_config(folder).get("quantization_config") or {}
    if not required and (not settings or _method(folder) == "mxfp4"):
        return ()
    block = settings.get("weight_block_size") if isinstance(settings, dict) else None
    valid = isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
    if not valid or _method(folder) != "fp8":
        raise MegarlError(
            f"{folder} is quantised, and its config.json does not describe block-wise FP8 "
            f"(`quant_method: fp8` with `weight_block_size`); {_SUPPORTED}"
        )
    return tuple(block or ())


def _method(folder: Path) -> object:
    settings = _read_config(folder).get("quantization_config")
    return settings.get("quant_method") if isinstance(settings, dict) else None


def _read_config(folder: Path) -> dict[str, Any]:
    file = folder / "config.json"  # a conversion is verified before it has one
    return json.loads(file.read_bytes()) if file.exists() else {}


def _separate_scales(catalog: Catalog, folder: Path) -> None:
    """Move the scales of quantised tensors out of `catalog.tensors`.

    FP8 is in DeepSeek's format: beside a `weight`, `weight_scale_inv` has a factor for each block of it.
    DeepSeek-V4 calls that `scale`.
    """
    config = _read_config(folder)
    config = (config.get("text_config") or {}) | config
    catalog.mxfp4 = take_mxfp4(catalog.tensors) if _method(folder) == "mxfp4" else {}
    catalog.mxfp4 |= take_fp4_matrices(catalog.tensors)
    quantised = [key for key, tensor in catalog.tensors.items() if tensor.dtype == FP8]
    catalog.block = fp8_block(folder, required=bool(quantised))
    if (named := config.get("dtype") or config.get("torch_dtype")) in FLOATS:
        catalog.dequantised = named
    for key in quantised:
        tensor, scale = catalog.tensors[key], catalog.tensors.pop(key + _SCALE, None)
        scale = scale or catalog.tensors.pop(key.removesuffix("weight") + "scale", None)
        blocks = (math.ceil(n / size) for n, size in zip(tensor.shape[-2:], catalog.block, strict=False))
        shape = (*tensor.shape[:-2], *blocks)
        if (
            scale is None
            or len(shape) < 2
            or scale.shape != shape
            or scale.dtype not in (*FLOATS, POWER_OF_TWO)
        ):
            where = f"{tensor.chunks[0].file}: {key}"
            raise MegarlError(f"{where} is FP8, and needs {key}{_SCALE} of the shape {list(shape)}")
        catalog.scales[key] = scale
