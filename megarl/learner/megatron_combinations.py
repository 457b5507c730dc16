"""What Megatron asserts about the `megatron` section once the learner starts, checked beforehand.

`megatron_fields` judges each field alone. Here a field meets the model, the other sections and other fields.
"""

import ast
import os
import re
from collections.abc import Iterator
from typing import Any

from megarl.config.learner import LearnerConfig
from megarl.config.schema import Config
from megarl.learner.megatron_fields import field_types, is_changed, is_latent_only, megatron_problems
from megarl.models.architecture import Architecture

_ENGINE = "learner.backend: transformer_engine"
_LATENT = "a model with latent attention"
_ATTENTION_BACKENDS = ["flash", "fused", "unfused", "local", "auto"]
_ENGINE_FIELDS = (
    "apply_rope_fusion",
    "batch_invariant_mode",
    "moe_permute_fusion",
    "moe_use_grouped_tensor",
    "overlap_dispatch_backward_with_experts_wgrad",
    "rmsnorm_impl",
    "symmetric_ar_type",
)


def combination_problems(config: Config, architecture: Architecture) -> list[str]:
    """List why Megatron would refuse the `megatron` section in this job.

    Fields that `megatron_problems` refuses on their own are left to it.
    """
    section = {name: value for name, value in config.megatron.items() if not megatron_problems({name: value})}
    if wrong := [problem for name, value in section.items() if (problem := _choice_problem(name, value))]:
        return wrong
    problems = [
        f"megatron.{name} needs {need}"
        for name, need, met in _requirements(config, architecture, section)
        if not met and name in section and is_changed(name, section[name])
    ]
    refused = {
        name: why for each in architecture.distinct_blocks for name, why in each.refused_fields.items()
    }
    problems += [
        f"megatron.{name} cannot be set: {why}" for name, why in refused.items() if section.get(name)
    ]
    if not architecture.latent:
        problems += [f"megatron.{name} needs {_LATENT}" for name in section if is_latent_only(name)]
    if section.get("attention_backend") == "local" and config.learner.backend == "transformer_engine":
        problems.append(f"megatron.attention_backend: local leaves no kernel to {_ENGINE}; leave it out")
    return problems + list(_recompute_problems(config.learner, architecture, section))


def _choice_problem(name: str, value: Any) -> str | None:
    """Check a value against its field's fixed choices, if the field has any."""
    annotation = field_types()[name]
    if literal := re.search(r"Literal(\[.*?\])", annotation):
        choices = ast.literal_eval(literal[1])
    elif name == "attention_backend":
        choices = _ATTENTION_BACKENDS
    else:
        return None
    if value in choices or (value is None and re.search("Optional|None", annotation)):
        return None
    return f"megatron.{name} must be one of {', '.join(map(str, choices))}, not {value!r:.80}"


def _requirements(
    config: Config, architecture: Architecture, section: dict[str, Any]
) -> Iterator[tuple[str, str, object]]:
    """Yield (field, what it needs once it leaves its default, whether the job has that)."""
    parallel, learner, get = config.parallel, config.learner, section.get
    for name in _ENGINE_FIELDS:
        yield name, _ENGINE, learner.backend == "transformer_engine"
    mixes = learner.backend == "transformer_engine" or config.model.dtype == "float32"
    yield "fp32_residual_connection", f"{_ENGINE}, whose layers take an input of another dtype", mixes
    exact = learner.backend == "torch" or os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0"
    yield "deterministic_mode", "NVTE_ALLOW_NONDETERMINISTIC_ALGO=0 in the environment", exact
    flex = learner.dispatcher == "deepep"
    yield "moe_enable_deepep", "learner.dispatcher: deepep", flex
    yield "moe_flex_dispatcher_backend", "learner.dispatcher: deepep", flex
    yield "moe_use_grouped_tensor", "a model with experts", architecture.experts

    unbatched = get("batch_p2p_comm") is False
    yield "overlap_p2p_comm", "parallel.vpp", parallel.pp == 1 or parallel.vpp
    yield "overlap_p2p_comm", "megatron.batch_p2p_comm: false", parallel.pp == 1 or unbatched
    overlapped = get("overlap_p2p_comm") and unbatched
    yield "overlap_p2p_comm_warmup_flush", "megatron.overlap_p2p_comm, and batch_p2p_comm: false", overlapped

    granularity = get("recompute_granularity", "full" if learner.recompute else None)
    yield "cpu_offloading", "parallel.pp: 1, and no recomputation", parallel.pp == 1 and not granularity
    yield "moe_layer_recompute", "no full recomputation, as in learner.recompute", granularity != "full"
    yield "distribute_saved_activations", "parallel.tp: 1", parallel.tp == 1 or not granularity
    yield "fine_grained_activation_offloading", "megatron.offload_modules", get("offload_modules")
    yield "fine_grained_activation_offloading", "megatron.cpu_offloading: false", not get("cpu_offloading")

    flash = get("attention_backend") == "flash" and get("flash_attention_version") in (3, 4)
    yield (
        "batch_invariant_mode",
        "megatron.attention_backend: flash, with flash_attention_version 3 or 4",
        flash,
    )
    yield "batch_invariant_mode", "model.dtype: bfloat16", config.model.dtype == "bfloat16"
    for name in ("batch_invariant_peer_tp_size", "moe_ep_invariant_combine"):
        yield name, "megatron.batch_invariant_mode", get("batch_invariant_mode")


def _recompute_problems(
    learner: LearnerConfig, architecture: Architecture, section: dict[str, Any]
) -> Iterator[str]:
    """Check the fields of activation recomputation against each other, and against `learner.recompute`."""
    preset = learner.recompute  # it sets all three fields, and the section may override each
    granularity = section.get("recompute_granularity", "full" if preset else None)
    method, layers = (
        section.get("recompute_method", preset),
        section.get("recompute_num_layers", preset or None),
    )
    if granularity == "full" and not (method and layers is not None and layers > 0):
        yield (
            "megatron.recompute_granularity: full needs recompute_method, and recompute_num_layers above 0; "
            "learner.recompute sets all three"
        )
    if granularity != "selective":
        return
    if layers is not None:
        yield (
            "megatron.recompute_granularity: selective needs learner.recompute: false, "
            "and no recompute_num_layers"
        )
    shared = architecture.experts and architecture.experts.shared_width
    needs = {
        **dict.fromkeys(("core_attn", "layernorm", "mlp", "moe"), ("", True)),
        "moe_act": (
            f"experts, and {_ENGINE}",
            architecture.experts is not None and learner.backend == "transformer_engine",
        ),
        "mla_up_proj": (_LATENT, architecture.latent),
        "shared_experts": (
            "megatron.moe_shared_expert_overlap: false",
            not (shared and section.get("moe_shared_expert_overlap")),
        ),
    }
    modules = section.get("recompute_modules") or []
    if not isinstance(modules, list) or not all(str(module) in needs for module in modules):
        yield f"megatron.recompute_modules must be a list of some of {', '.join(needs)}, not {modules!r:.80}"
        return
    for module in modules:
        need, met = needs[module]
        if not met:
            yield f"megatron.recompute_modules: {module} needs {need}"
