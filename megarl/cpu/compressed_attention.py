"""The kernels under Megatron's compressed attention: FlashMLA's, and cuDNN's for the indexer.

The packed layout, the indices and the exchanges of context parallelism remain Megatron's.
"""

from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.transformer.experimental_attention_variant import csa
from megatron.core.transformer.experimental_attention_variant.csa_utils import packed_sparse_attention
from torch import Tensor


def stand_in() -> None:
    indexer = SimpleNamespace(indexer_forward_wrapper=_scores, indexer_top_k_wrapper=_best)
    packed_sparse_attention.sbhd._DSA = indexer
    csa.packed_csa_sparse_attn, csa.get_flash_mla_topk_alignment = _attend, lambda: 1
    csa.rotate_activation = lambda x: x  # it turns queries and keys alike, so it changes no score


def _attend(query: Tensor, keys: Tensor, sink: Tensor, indices: Tensor, scale: float, **_: Any) -> Tensor:
    """Queries [t, heads, dim] attend to the `indices` [t, k] of `keys` [n, dim], which are the values too."""
    chosen = torch.zeros(len(query), len(keys) + 1, dtype=torch.bool).scatter_(1, indices.long() + 1, True)
    scores = (query.float() @ keys.float().T * scale).masked_fill(~chosen[:, None, 1:], -torch.inf)
    weights = torch.cat([scores, sink[:, None].expand(len(query), -1, 1)], -1).softmax(-1)[..., :-1]
    return (weights @ keys.float()).flatten(1).to(query.dtype)


def _scores(
    q: Tensor, k: Tensor, w: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_k: int, **_: Any
) -> dict[str, Tensor]:
    """Each query's score for each pooled key of its sequence: [t, max_seqlen_k]."""
    sequence = torch.bucketize(torch.arange(len(q)), cu_seqlens_q[1:], right=True)
    places = (cu_seqlens_k[sequence, None] + torch.arange(max_seqlen_k)).clamp(max=len(k) - 1)
    scores = torch.einsum("thk,th->tk", (q.float() @ k[:, 0].float().T).relu(), w.float())
    return {"scores": scores.gather(1, places)}


def _best(scores: Tensor, lengths: Tensor, top_k: int, **_: Any) -> dict[str, Tensor]:
    visible = scores.masked_fill(torch.arange(scores.shape[1]) >= lengths[:, None], -torch.inf)
    return {"indices": visible.topk(top_k).indices.int()}
