"""Writing a run's LoRA factors as a folder that PEFT loads.

The learner has them as Megatron's layers are cut (`megarl.models.lora`), and PEFT wants them as transformers'
are. Outside the experts that is one pair for each published matrix. transformers 5 holds a layer's experts in
two tensors, so those are `target_parameters`, and a tensor that joins gate and up has twice the rank.
"""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from megarl.cluster.peers import Peers
from megarl.config.lora import LoraConfig
from megarl.models import Architecture
from megarl.models.boxes import Box, Shard
from megarl.models.lora import AdaptedLayer, adapted_layers, row_slots
from megarl.weights.export import replace_folder, write_on_rank0

type _Factors = dict[str, Tensor]  # whole, by their keys in a checkpoint


def export_adapter(
    dest: Path, base: str, architecture: Architecture, lora: LoraConfig, shards: Sequence[Shard], ranks: Peers
) -> None:
    """Write the factors to `dest`, for the model named `base`. Collective. Rank 0 holds them all."""
    factors = _gather(adapted_layers(architecture, lora), lora.rank, shards, ranks)
    dest = dest.resolve()

    def write() -> None:
        settings, tensors = _for_peft(architecture, lora, factors)
        (draft := dest.with_name(f"{dest.name}.partial")).mkdir(exist_ok=True)
        save_file(tensors, draft / "adapter_model.safetensors", {"format": "pt"})
        settings |= {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base}
        (draft / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n")
        replace_folder(dest, draft)

    write_on_rank0(ranks, dest, write)


def _gather(layers: dict[str, AdaptedLayer], rank: int, shards: Sequence[Shard], ranks: Peers) -> _Factors:
    """The whole factors on rank 0. They travel a layer at a time, so that no second copy is ever whole."""
    own: dict[str, list[Shard]] = {}
    for shard in shards:
        own.setdefault(shard.box.name, []).append(shard)
    factors = {}
    for layer in layers.values():
        *experts, _, columns = next(iter(layer.layouts.values())).shape
        shapes = {f"{key}.lora_b": (*each.shape[:-1], rank) for key, each in layer.layouts.items()}
        shapes[f"{layer.key}.lora_a"] = (*experts, layer.slot_count * rank, columns)
        mine = [(box, view.to("cpu", copy=True)) for key in shapes for box, view in own.get(key, ())]
        for box, values in (each for theirs in ranks.gather(mine) for each in theirs):
            if box.name not in factors:
                factors[box.name] = values.new_empty(shapes[box.name])
            Shard(Box.whole(box.name, shapes[box.name]), factors[box.name]).part(box).copy_(values)
    return factors


def _for_peft(
    architecture: Architecture, lora: LoraConfig, factors: _Factors
) -> tuple[dict[str, object], _Factors]:
    """The settings of `adapter_config.json` that follow from the factors, and the tensors by PEFT's names."""
    modules, slots, pairs, alpha = [], {}, {}, lora.alpha or lora.rank
    layers = adapted_layers(architecture, lora)
    for layer in layers.values():
        if ".experts.experts." not in layer.key:
            for name, pair in _by_matrix(layer, lora.rank, factors):
                modules.append(module := architecture.names.in_transformers(name).removesuffix(".weight"))
                pairs[module] = pair
            continue
        parameter = architecture.names.in_transformers(_fused_name(architecture, layer))
        slots[parameter] = layer.slot_count
        # PEFT wraps the experts' module once for each tensor, so the first lies within the second's wrapper.
        is_inner = "linear_fc1" in layer.key and layer.key.replace("linear_fc1", "linear_fc2") in layers
        pairs[parameter.rpartition(".")[0] + ".base_layer" * is_inner] = _stacked(layer, lora.rank, factors)
    settings: dict[str, object] = {
        "r": lora.rank,
        "lora_alpha": alpha,
        "target_modules": modules,
        "target_parameters": list(slots),
        "rank_pattern": {re.escape(name): lora.rank * count for name, count in slots.items() if count > 1},
        "alpha_pattern": {re.escape(name): alpha * count for name, count in slots.items() if count > 1},
    }
    return settings, {
        f"base_model.model.{module}.lora_{side}.weight": factor.clone(memory_format=torch.contiguous_format)
        for module, pair in pairs.items()
        for side, factor in zip("AB", pair, strict=True)
    }


def _by_matrix(
    layer: AdaptedLayer, rank: int, factors: _Factors
) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    """Each target's published name, its A [r, in], and its B [out, r] with its rows in published order."""
    rows: dict[str, dict[int, Tensor]] = {name: {} for name in layer.slots}
    for key, layout in layer.layouts.items():
        for box, (at, _), _ in layout.parts:
            if box.name in rows:
                rows[box.name][box.start[0]] = factors[f"{key}.lora_b"].narrow(0, at, box.shape[0])
    for name, slot in layer.slots.items():
        a = factors[f"{layer.key}.lora_a"].narrow(0, slot * rank, rank)
        yield name, (a, torch.cat([values for _, values in sorted(rows[name].items())]))


def _stacked(layer: AdaptedLayer, rank: int, factors: _Factors) -> tuple[Tensor, Tensor]:
    """All experts' A [experts x R, in] and B [out, R x experts], where R is the rank times the slots."""
    b = factors[f"{layer.key}.lora_b"]
    by_slot = b.new_zeros(*b.shape[:2], layer.slot_count, rank)
    for rows, slot in row_slots(layer, layer.key):
        by_slot[rows][:, :, slot] = b[rows]
    return factors[f"{layer.key}.lora_a"].flatten(0, 1), by_slot.flatten(2).permute(1, 2, 0).flatten(1)


def _fused_name(architecture: Architecture, layer: AdaptedLayer) -> str:
    """What transformers 5 calls the tensor that holds these matrices of all experts."""
    layout = layer.layouts[layer.key]
    spelt = (name for name, other in architecture.spellings.items() if other == layout)
    return next(spelt, layout.parts[0].box.name)
