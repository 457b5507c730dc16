"""The indexer of DeepSeek-V3.2 and GLM-5. It scores with unquantised keys, where a GPU's uses FP8."""

from typing import Any

import torch
from sglang.srt.arg_groups import model_hook, overrides
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

from megarl.cpu.sglang.precision import keep_in_model_dtype


def stand_in() -> None:
    run = overrides.run_post_process_pass

    def run_unless_for_gpus(args: Any, step: Any) -> Any:
        """Two passes ask CUDA for the device, and choose a cache of bfloat16."""
        return None if step.__name__.startswith("_dsa_") else run(args, step)

    overrides.run_post_process_pass = model_hook.run_post_process_pass = run_unless_for_gpus
    # SGLang's own version imports the GPUs' attention back ends.
    kv_cache_configurator.calculate_mla_kv_cache_dim = lambda model_config, **_: (
        model_config.kv_lora_rank + model_config.qk_rope_head_dim
    )
    Indexer.forward_native = Indexer.forward_cpu = _choose_keys
    keep_in_model_dtype(Indexer, "weights_proj.weight")


def _choose_keys(
    self: Any, x: Tensor, q_lora: Tensor, positions: Tensor, forward_batch: Any, **_: Any
) -> Tensor:
    """The positions that each token attends to: [tokens, top-k], padded with -1."""
    backend, rotated = get_attn_backend(), self.rope_head_dim
    q, k = self.wq_b(q_lora)[0].unflatten(1, (self.n_heads, -1)), self.k_norm(self.wk(x)[0])[:, None]
    turned = self.rotary_emb(positions, q[..., :rotated].contiguous(), k[..., :rotated].contiguous())
    q[..., :rotated], k[..., :rotated] = turned
    if "cached_keys" not in vars(self):  # by the slots of the main cache
        pool = backend.token_to_kv_pool
        self.cached_keys = torch.zeros(pool.size + pool.page_size, self.head_dim)
    self.cached_keys[forward_batch.out_cache_loc] = k[:, 0].float()
    weights, chosen = (
        x.float() @ self.weights_proj.weight.float().T,
        torch.full((len(x), self.index_topk), -1),
    )
    for tile in backend.tiles(forward_batch, self.layer_id, None):
        scores = torch.einsum("bqhd,bkd->bqhk", q[tile.rows].float(), self.cached_keys[tile.slots]).relu_()
        scores = (weights[tile.rows][:, :, None] @ scores)[:, :, 0]  # [blocks, queries, keys]
        scores.masked_fill_(tile.key_positions[:, None] > tile.query_positions[..., None], -torch.inf)
        best = scores.topk(
            min(self.index_topk, scores.shape[2])
        )  # without a window, a key's place is its position
        chosen[tile.rows, : best.indices.shape[2]] = torch.where(best.values > -torch.inf, best.indices, -1)
    return chosen
