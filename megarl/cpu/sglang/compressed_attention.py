"""DeepSeek-V4, for which SGLang has no CPU path. compressed_cache.py has the kernels of its caches."""

import copy
import functools
import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.cpu.sglang import compressed_cache as cache
from megarl.cpu.sglang import experts, latent_attention

_CUDA_ONLY = "FLASHMLA_SPARSE_PREFILL USE_TOPK_V2 USE_FUSED_HASH_TOPK USE_TILELANG_MHC_POST FUSE_MHC_POST_PRE"


def stand_in() -> None:
    os.environ.update(TRITON_INTERPRET="1", SGLANG_FP8_PAGED_MQA_LOGITS_TORCH="1")
    os.environ.update({f"SGLANG_OPT_{name}": "0" for name in _CUDA_ONLY.split()})
    latent_attention.stand_in()
    _allow_the_cpu()
    _caches()
    _layers()


def _allow_the_cpu() -> None:
    from sglang.srt.mem_cache import kv_cache_configurator as configurator
    from sglang.srt.model_executor import model_runner

    # It would pad the one key-value head, and allows a CPU no FP8 cache, which is this model's only kind.
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_, **__: config
    configurator.current_platform = copy.copy(configurator.current_platform)
    configurator.current_platform.is_cpu = lambda: False


def _caches() -> None:
    from sglang.srt.layers.attention import deepseek_v4_backend as backend
    from sglang.srt.layers.attention.dsv4 import compressor_v2, indexer
    from sglang.srt.mem_cache import deepseek_v4_memory_pool

    deepseek_v4_memory_pool.fused_k_norm_rope_flashmla = cache.store_keys
    compressor_v2.CompressorPrefillPlan.generate = cache.plan_pooling
    compressor_v2.CompressorDecodePlan.generate = cache.plan_pooling
    compressor_v2.compress_forward, compressor_v2.compress_norm_rope_store = cache.pool, cache.store_pooled
    indexer.fp8_paged_mqa_logits_torch = cache.index_scores
    indexer.fused_q_indexer_rope_hadamard_quant = lambda q, weights, scale, angles, positions: (
        cache.turned(q, angles[positions]),
        weights.float()[..., None] * scale,
    )
    backend._create_flashmla_metadata = lambda: None
    backend.DeepseekV4AttnBackend._flash_mla_with_kvcache = staticmethod(cache.attend)
    backend.DeepseekV4AttnBackend._move_to_device = lambda _, values: torch.tensor(values, dtype=torch.int32)


def _layers() -> None:
    from sglang.kernels.ops.layernorm import mhc, mhc_head
    from sglang.srt.models import deepseek_v2, deepseek_v4

    def mix(norm_weight: Tensor | None = None, norm_eps: float | None = None, **operands: Any) -> Any:
        post, combination, x = mhc._mhc_pre_torch(**operands)
        return (
            post,
            combination,
            x if norm_weight is None else F.rms_norm(x, x.shape[-1:], norm_weight, norm_eps),
        )

    mhc.mhc_pre, mhc_head.fused_hc_head = mix, deepseek_v4.hc_head_torch
    deepseek_v4.fused_q_norm_rope = lambda q, out, eps, angles, positions: out.copy_(
        cache.turned(F.rms_norm(q, q.shape[-1:], eps=eps), angles[positions])
    )
    deepseek_v4.fused_rope_inplace = lambda q, _, angles, positions, inverse: q.copy_(
        cache.turned(q, angles[positions].conj())
    )
    deepseek_v2.silu_and_mul_clamp = lambda x, out, limit: out.copy_(_limited(x, limit))
    experts.ACTIVATIONS["silu"] = lambda x, config: _limited(x, config.swiglu_limit)
    model, build = deepseek_v4.DeepseekV4ForCausalLM, deepseek_v4.DeepseekV4ForCausalLM.__init__

    @functools.wraps(build)
    def build_and_widen(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        for weight in self.parameters():  # four kinds of matrix are bfloat16, whatever the server's dtype
            if weight.dtype == torch.bfloat16:
                weight.data = weight.data.to(torch.get_default_dtype())

    model.__init__, model._prewarm_mhc_kernels = build_and_widen, lambda _: None


def _limited(x: Tensor, limit: float) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
