"""The random MoE of 50 million weights, and a CPU server for it, that several benchmarks use."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megarl.config.rollout import ServersConfig
from megarl.inference.admin import AdminClient
from megarl.inference.generation import RouteFormat
from megarl.inference.server import ServerProcess, ServerSpec
from megarl.models import read_architecture
from megarl.records import Endpoint

RANDOM_MOE: dict[str, Any] = {
    "vocab_size": 8192,
    "hidden_size": 512,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "norm_topk_prob": True,
}


def save_random_moe(folder: Path, **sizes: Any) -> Path:
    """Write the model, which has no end-of-text token, with any other `sizes`."""
    import torch
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    torch.manual_seed(0)
    config = Qwen3MoeConfig(**RANDOM_MOE | sizes)
    AutoModelForCausalLM.from_config(config, dtype="float32").save_pretrained(folder)
    return folder


def route_format(model: Path) -> RouteFormat | None:
    architecture = read_architecture(model)
    return RouteFormat.of(architecture) if architecture.moe_layers else None


@contextlib.contextmanager
def server(model: Path, dtype: str, threads: int, **flags: Any) -> Iterator[Endpoint]:
    """A server as a run starts it, with the model's weights. Its log is `server.log`, beside the model."""
    routes = route_format(model) is not None
    spec = ServerSpec(model, "cpu", dtype, ServersConfig(args=flags), model.parent, routes, threads=threads)
    process = ServerProcess("server", spec)
    try:
        admin = AdminClient(endpoint := process.start(), timeout=600)
        admin.update_weights_from_disk(model)
        admin.update_weight_version(0)
        yield endpoint
    finally:
        process.stop()
