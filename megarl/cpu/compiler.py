"""A stand-in for torch's compiler, which takes as long to import as torch, and which a CPU run never uses.

Megatron, SGLang and torch's own optimizers import it only to mark which functions it should compile or skip.
"""

import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

_DECORATORS = "disable", "allow_in_graph", "disallow_in_graph", "assume_constant_result"


def skip_compiler() -> None:
    """Make `torch.compile` and its kin return their function. This process can then never import the rest."""
    import torch

    vars(torch)["compile"] = _unchanged
    if "torch._dynamo" not in sys.modules:
        decorators = dict.fromkeys(_DECORATORS, _unchanged)
        rules = _module("torch._dynamo.trace_rules", clear_lru_cache=lambda: None)  # torch.distributed's call
        config = types.SimpleNamespace(error_on_nested_fx_trace=True)  # torch.utils.checkpoint reads it
        vars(torch)["_dynamo"] = _module(
            "torch._dynamo", graph_break=lambda: None, trace_rules=rules, config=config, **decorators
        )
        # transformers imports this name for flex attention.
        _module("torch._dynamo._trace_wrapped_higher_order_op", TransformGetItemToIndex=None)


def _module(name: str, **attributes: object) -> types.ModuleType:
    sys.modules[name] = module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    vars(module).update(attributes)
    return module


def _unchanged(function: Callable[..., Any] | None = None, *_: object, **__: object) -> Callable[..., Any]:
    """A decorator that does nothing, whether it is written with options or without."""
    return _unchanged if function is None else function
