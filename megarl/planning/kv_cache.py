"""How many tokens an SGLang server can hold, by the rules with which SGLang sizes its KV cache."""

from typing import Any

from megarl.config.rollout import ServersConfig
from megarl.inference.sglang_flags import server_settings
from megarl.models import Architecture
from megarl.models.blocks.sizes import ServerRanks
from megarl.planning.memory import server_weights

_MIB = 1 << 20
_CUDA_CONTEXT = 1024 * _MIB  # an estimate, with NCCL's buffers: SGLang divides what is free after them
_CPU_TOKENS = 16384  # megarl.cpu.sglang's default for max_total_tokens
# Bytes for each cached value, with its share of a block's scale. Other dtypes are the model's.
_CACHE_WIDTHS = {"bf16": 2, "bfloat16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1, "int8": 1, "mxfp8": 1 + 1 / 32}
_CACHE_WIDTHS |= dict.fromkeys(("nvfp4", "fp4_mx_block16", "fp4_e4m3_block16"), 1 / 2 + 1 / 16)


def cache_count(servers: ServersConfig) -> int:
    """The number of KV caches in one server: with DP attention, one for each group of ranks."""
    return int(server_settings(servers.args).get("attn_dp_size", 1))


def cache_tokens(
    servers: ServersConfig, architecture: Architecture, dtype: str, gpu_bytes: int | None, taken: int = 0
) -> int:
    """The tokens that each of a server's caches holds. `gpu_bytes` is None on a CPU.

    `taken` bytes of each GPU are another process's.
    """
    flags = server_settings(servers.args)
    if gpu_bytes is None:
        return int(flags.get("max_total_tokens", _CPU_TOKENS))
    width = 4 if dtype == "float32" else 2
    caches = [block.cache(ServerRanks(servers.tp, servers.ep, flags)) for _, block in architecture.blocks]
    weights = server_weights(servers, architecture, dtype) - flags.get("cpu_offload_gb", 0) * 1024 * _MIB
    weights += sum(cache.fixed for cache in caches) * width
    room: float = static_bytes(servers, architecture, gpu_bytes, taken) - max(weights, 0)
    if state := sum(cache.state_bytes for cache in caches):
        room -= _room_for_states(flags, state, room)
    token = sum(cache.token for cache in caches) * _CACHE_WIDTHS.get(flags.get("kv_cache_dtype", ""), width)
    tokens = max(int(room / token), 0)
    return min(tokens, flags.get("max_total_tokens", tokens))


def _room_for_states(flags: dict[str, Any], state: float, room: float) -> float:
    """The bytes of `room` that go to recurrent states of `state` bytes each, and not to the KV cache."""
    count = flags.get("max_mamba_cache_size")
    if count is None and flags.get("disable_radix_cache"):
        count = flags.get("max_running_requests")
    if count is not None:
        return float(count // flags.get("attn_dp_size", 1) * state)
    ratio = float(flags.get("mamba_full_memory_ratio", 0.9))
    return room * ratio / (1 + ratio)


def static_bytes(servers: ServersConfig, architecture: Architecture, gpu_bytes: int, taken: int) -> int:
    """The most that a server rank spends on weights and cache: a share of what is free when it starts."""
    flags = server_settings(servers.args)
    fraction = static_fraction(flags, servers.tp, gpu_bytes, latent=architecture.latent)
    return round((gpu_bytes - taken - _CUDA_CONTEXT) * fraction)


def static_fraction(flags: dict[str, Any], tp: int, gpu_bytes: int, *, latent: bool) -> float:
    """`mem_fraction_static`: the share of a GPU for weights and cache. A test holds it to SGLang's own."""
    if "mem_fraction_static" in flags:
        return float(flags["mem_fraction_static"])
    size, groups = gpu_bytes / _MIB, flags.get("attn_dp_size", 1)
    chunk, batch = _default_sizes(size / 1024, tp)
    chunk = flags.get("chunked_prefill_size", chunk)
    if "max_running_requests" in flags:
        batch = max(flags["max_running_requests"] // groups, 1)
    batch = max(flags.get("cuda_graph_bs_decode", [flags.get("cuda_graph_max_bs_decode", batch)]))
    decode_graphs = not flags.get("disable_decode_cuda_graph")

    # In MiB: metadata, a prefill's activations, communication, and the CUDA graphs.
    prefill = chunk if chunk > 0 else flags.get("max_prefill_tokens", 16384)
    reserved = 512 + 1.5 * max(prefill, 2048) + 128 * tp + (2 * batch if decode_graphs else 0)
    if groups > 1:
        reserved += batch * groups * (4.5 if batch > 300 else 3)
    if not flags.get("disable_prefill_cuda_graph"):
        reserved += 1536 if latent else 8 * (42 + chunk // 512)  # 8 MiB a captured size; about so many
    if size > 60 * 1024:
        reserved = max(reserved, 10 * 1024)
    if flags.get("moe_a2a_backend") == "deepep" and decode_graphs:
        reserved += 2048
    return float(1 - reserved / size)


def _default_sizes(gpu_gib: float, tp: int) -> tuple[int, int]:
    """SGLang's defaults for the tokens of a prefill chunk, and the largest batch with a CUDA graph."""
    if gpu_gib < 20:
        return 2048, 8
    if gpu_gib < 60:
        return 4096, 128 if tp < 4 else 160
    if gpu_gib < 160:
        return 8192, 256 if tp < 4 else 512
    return 16384, 512
