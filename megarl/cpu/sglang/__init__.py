"""Lets stock SGLang serve on a CPU without AMX.

Scheduling, caching, the models, weight loading and HTTP remain SGLang's own. Only native kernels are stood
in for. Each module listed below has one job, and a function `stand_in` that puts its kernels in place.
To add a kind of block, write such a module and list it in `_BY_MODEL`.
"""

import functools
import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any

from megarl.cpu.compiler import skip_compiler
from megarl.cpu.sglang.absent import hide_native_packages
from megarl.processes.startup import hidden_packages, import_transformers

__all__ = ["FLAGS", "hide_native_packages", "import_sglang", "install"]

_ALWAYS = ("runtime", "memory_saver", "attention", "products", "experts", "sampling")
# The modules that only some models need, by a test of config.json. No other server imports them.
_BY_MODEL: dict[str, Callable[[dict[str, Any]], bool]] = {
    "fp8": lambda config: "quantization_config" in config,
    "latent_attention": lambda config: "kv_lora_rank" in config,
    "sparse_attention": lambda config: "index_topk" in config and "kv_lora_rank" in config,
    "compressed_attention": lambda config: config["model_type"] == "deepseek_v4",
    "delta_net": lambda config: config["model_type"].startswith(("qwen3_next", "qwen3_5")),
    "mamba": lambda config: config["model_type"] == "nemotron_h",
    "sinks": lambda config: config["model_type"] == "gpt_oss",
    "wide_norm": lambda config: config["model_type"] == "minimax_m2",
}

# A CPU server's default flags. They go before the user's own, which therefore override them.
FLAGS = [
    *("--device", "cpu", "--attention-backend", "torch_native", "--grammar-backend", "none"),
    *("--max-total-tokens", "16384", "--max-running-requests", "256", "--sleep-on-idle"),
]

_SETTINGS = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_NCCL_SO_PATH": "/nonexistent",  # a CUDA build of torch ships NCCL, which must not be loaded
    "TORCH_COMPILE_DISABLE": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def install(ranks: int, config: dict[str, Any]) -> None:
    """Prepare this process to launch a server of `ranks` ranks, for the model with this config.json.

    Call it before importing sglang yourself.
    """
    os.environ.update(_SETTINGS)
    # SGLang demands a list of cores for each rank, but binds threads to them only with AMX.
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("0" * ranks)
    import_sglang()
    for name, is_needed in _BY_MODEL.items():
        if is_needed(config):
            _stand_in(name)


@functools.cache
def import_sglang() -> None:
    """Import SGLang's server with the stand-ins in place. This part of `install` suits any server."""
    os.environ.update(_SETTINGS)
    sys.modules["megatron"] = None  # type: ignore[assignment]  # only SGLang's debugging aids would import it
    with hidden_packages("scipy"):  # only transformers' object detection would import it
        import_transformers()
        hide_native_packages()
        skip_compiler()
        for name in _ALWAYS:
            _stand_in(name)
        import sglang.launch_server
        import sglang.srt.entrypoints.http_server
        import sglang.srt.model_executor.model_runner  # noqa: F401

    # The scheduler and the detokenizer keep these changes if they are forked, and need not import again.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None


def _stand_in(module: str) -> None:
    importlib.import_module(f"{__name__}.{module}").stand_in()
