"""A micro-batch as this rank's tensors. Tokens, routes and targets all follow one `TokenLayout`.

Shapes use P for the padded micro-batch's rows, t = P / (cp x tp) for the rows that a router sees on this
rank, and R for the tokens that carry loss on this context-parallel (CP) rank.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from numpy.typing import NDArray
from torch import Tensor

from megarl import per_token
from megarl.config.learner import ParallelConfig
from megarl.errors import MegarlError
from megarl.learner.attention.tiles import Tile, cut_into_tiles
from megarl.learner.attention.varlen import VarlenCall, plan_calls
from megarl.learner.token_layout import Indices, TokenLayout, zigzag
from megarl.learner.token_tree import TokenTree, int32
from megarl.models import Architecture
from megarl.records import Microbatch


@dataclass(kw_only=True)
class PackedSequences(PackedSeqParams):
    """Megatron's description of packed sequences, extended with what our attention and routers need.

    Megatron passes it to every layer as an argument. So a recomputed layer gets its own micro-batch's routes
    again, whichever micro-batches have run since.
    """

    shared: bool  # the rows are a prefix tree's, which Megatron's own fields describe as one sequence
    tree: TokenTree
    tiles: list[Tile]  # for attention in plain torch
    calls: list[VarlenCall]  # for attention with a variable-length kernel
    rope_positions: Tensor | None  # [P], the position whose angles belong at each place of Megatron's table
    # The experts to replay, [t, top-k], by Hugging Face layer number. None: the routers choose.
    routes: dict[int, Tensor] | None
    sequences: int  # how many there are, without any of padding
    copies: Tensor  # [t], the sequences that each row is part of; 0 for padding
    first_sequence: Tensor  # [t], the first of those. Numbered in depth-first order, they are consecutive.
    counted_layers: set[int] = field(default_factory=set)  # those whose routes are already in the metrics


@dataclass
class Targets:
    """The R tokens that carry loss on this CP rank, with what the loss needs of each. Each tensor is [R]."""

    rows: Tensor  # the row of the hidden state that predicts it; shared, it may predict several
    ids: Tensor  # the token that was sampled
    sequence: Tensor
    sequence_length: Tensor  # the number of loss tokens in its sequence, over all CP ranks
    episode_length: Tensor  # the number of loss tokens in its episode
    advantage: Tensor
    fresh: Tensor  # its staleness is 0: the policy version that the step starts from sampled it
    rollout_logprobs: Tensor  # the server's
    values: dict[str, Tensor]  # further ones, by name
    kept: tuple[Tensor, Tensor] | None  # on the host, the ids that each was sampled from, and how many
    proximal_logprobs: Tensor | None = None  # None: the training pass's own logprobs serve
    reference_logprobs: Tensor | None = None  # None: there is no reference model


@dataclass(frozen=True)
class Inputs:
    """One micro-batch on this rank's device, ready for a forward pass."""

    tokens: Tensor  # [1, P / cp]
    packed: PackedSequences
    targets: Targets


def prepare(
    microbatch: Microbatch,
    parallel: ParallelConfig,
    architecture: Architecture,
    layers: list[int],
    device: torch.device,
    *,
    replay_routes: bool,
    backend: str,
) -> Inputs:
    """Pad a micro-batch, take this rank's share of it, and move that to the device.

    `layers` are the Hugging Face numbers of this stage's MoE layers, in the order of `microbatch.routes`.
    """
    if any(block.contiguous for block in architecture.distinct_blocks):
        layout = TokenLayout.in_runs(microbatch.lengths, parallel)
    else:
        layout = TokenLayout.of(microbatch.lengths, microbatch.rows, parallel)
    cp_rank = parallel_state.get_context_parallel_rank()
    held = layout.held_by(cp_rank)  # [P / cp]
    # Sequence parallelism gives each TP rank's routers one contiguous piece of those rows: [t].
    own_share = held.reshape(parallel.tp, -1)[parallel_state.get_tensor_model_parallel_rank()]
    routes = None
    if replay_routes and layers and len(microbatch.lengths):
        if microbatch.routes is None:
            raise MegarlError("rollout.replay_routes is on, but a micro-batch came without routes")
        padded = _padded_routes(microbatch.routes, layout.source[own_share], architecture.num_experts)
        routes = dict(zip(layers, _tensor(padded, device).unbind(1), strict=True))
    plain_torch = backend == "torch"
    varlen = device.type == "cuda" if plain_torch else layout.shared or parallel.cp > 1
    # The sequences through a row are those that end within its subtree.
    last_rows = np.sort(layout.row[microbatch.lengths.cumsum() - 1])
    first, stop = last_rows.searchsorted(own_share), last_rows.searchsorted(layout.end[own_share])
    packed = PackedSequences(
        **_packing(np.array([layout.size]) if layout.shared else layout.path_lengths, device),
        shared=layout.shared,
        tree=TokenTree.of(layout, cp_rank, device),
        tiles=cut_into_tiles(layout, cp_rank) if plain_torch and not layout.contiguous else [],
        calls=plan_calls(layout, cp_rank, device) if varlen and not layout.contiguous else [],
        rope_positions=int32(_rope_positions(layout, cp_rank), device) if layout.shared else None,
        routes=routes,
        sequences=len(microbatch.lengths),
        copies=int32(stop - first, device),
        first_sequence=int32(first, device),
    )
    # Padding's source is -1, which picks the appended value.
    tokens = np.append(microbatch.tokens, 0)[layout.source[held]]
    return Inputs(_tensor(tokens[None], device), packed, _targets(microbatch, layout, cp_rank, device))


def _packing(lengths: Indices, device: torch.device) -> dict[str, Any]:
    """The fields of Megatron's `PackedSeqParams`, for sequences of these padded lengths.

    Attention takes padding for part of its sequence. That is harmless: it comes last, so no token sees it.
    """
    bounds = int32(np.append(0, lengths.cumsum()), device)
    return {
        "qkv_format": "thd",
        **{f"cu_seqlens_{kind}": bounds for kind in ("q", "kv", "q_padded", "kv_padded")},
        **{f"max_seqlen_{kind}": int(lengths.max()) for kind in ("q", "kv")},
    }


def _rope_positions(layout: TokenLayout, cp_rank: int) -> Indices:
    """Put this rank's positions where Megatron looks for its share of one sequence of P rows."""
    positions = np.zeros(layout.size, np.int64)
    positions[zigzag(np.array([layout.size]), layout.cp) == cp_rank] = layout.position[
        layout.held_by(cp_rank)
    ]
    return positions


def _padded_routes(routes: NDArray[Any], source: Indices, experts: int) -> NDArray[Any]:
    """The routes of the rows whose tokens are `source`: [t, MoE layers, top-k].

    Padding needs routes too, and takes the experts in turn. One expert twice for a token would break
    dispatch, and the same experts for all padding would skew their load.
    """
    padding, top_k = source < 0, routes.shape[2]
    padded = np.empty((len(source), *routes.shape[1:]), routes.dtype)
    padded[~padding] = routes[source[~padding]]
    padded[padding] = np.arange(padding.sum() * top_k).reshape(-1, 1, top_k) % experts
    return padded


def _targets(microbatch: Microbatch, layout: TokenLayout, cp_rank: int, device: torch.device) -> Targets:
    """Pick out the loss tokens whose rows this CP rank holds."""
    sequences = np.repeat(np.arange(len(microbatch.lengths)), microbatch.lengths)  # [T]
    source = np.flatnonzero(microbatch.loss_mask & (layout.owner[layout.row] == cp_rank))  # [R]
    sequence, values = sequences[source], per_token.select(microbatch.values, source)
    kept = values.get(per_token.KEPT)
    return Targets(
        rows=_tensor(layout.held_by(cp_rank).searchsorted(layout.row[source]), device),
        ids=_tensor(microbatch.targets[source], device),
        sequence=_tensor(sequence, device),
        sequence_length=_tensor(np.bincount(sequences[microbatch.loss_mask])[sequence], device),
        episode_length=_tensor(microbatch.episode_tokens[sequence].astype(np.int64), device),
        advantage=_tensor(microbatch.advantages[source], device),
        fresh=_tensor(microbatch.staleness[source] == 0, device),
        rollout_logprobs=_tensor(microbatch.logprobs[source], device),
        values={name: _tensor(each, device) for name, each in values.items() if isinstance(each, np.ndarray)},
        kept=(torch.from_numpy(kept.items), torch.from_numpy(kept.sizes))
        if isinstance(kept, per_token.Ragged)
        else None,
    )


def _tensor(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device)
