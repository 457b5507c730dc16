"""Routing replay (R3): the learner's routers use the experts that the server chose for each token.

Where two experts score alike, rounding or a stale weight makes the engines choose differently, and the
token's logprob jumps. So the server records its choices, and they travel with the tokens. Only the choice is
replayed. The experts' weights still come from this router's scores, so it keeps its gradient. With top-2 of
four experts:

    this router's scores   0.40  0.25  0.24  0.11
    its own choice         x     x                   only counted, in `train/route_mismatch`
    the server's choice    x           x
    weights, normalised    0.625 0     0.375 0

See "Stabilizing MoE Reinforcement Learning by Aligning Training and Inference Routers", arXiv:2510.11370.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler, topk_routing_with_score_function
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
from torch import Tensor

from megarl.learner.inputs import PackedSequences
from megarl.learner.metrics import MetricAccumulator


class Router(TopKRouter):
    """Megatron's top-k router, extended to replay routes, count expert load and add a balance loss."""

    accumulator: MetricAccumulator | None = None  # set while gradients are being computed

    def __init__(self, *args: Any, balanced: bool, block_layers: list[int], **kwargs: Any) -> None:
        """`block_layers` gives the model's layer for each block, which is what Megatron calls a layer."""
        super().__init__(*args, **kwargs)
        self.balanced, self.block_layers = balanced, block_layers
        self.frozen_expert_bias = True  # or Megatron would move the experts' bias at every update
        self.router_replay.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
        # Megatron's global registry is not used: routes come with each call, in `PackedSequences`.
        RouterReplay.clear_global_router_replay_instances()

    def routing(
        self, logits: Tensor, *args: Any, packed_seq_params: PackedSequences, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Return each token's weight for each expert, and whether it goes there: [t, experts] each."""
        packed = packed_seq_params
        layer = self.block_layers[self.layer_number - 1]
        flat = logits.view(-1, self.num_experts)  # [t, experts]
        by_table = self.is_hash_layer  # such a layer has nothing to choose, replay or balance
        own = self.tid2eid[kwargs["input_ids"].flatten()].long() if by_table else self._own_choice(flat)
        routes = own if by_table or packed.routes is None else packed.routes[layer].long()  # [t, top-k]
        with RouterReplay.replay_indices_for_call(self.router_replay, routes):
            weights, routing_map = super().routing(logits, *args, packed_seq_params=packed, **kwargs)
        if by_table or self.accumulator is None:
            return weights, routing_map
        imbalance = self._imbalance(flat, routes, packed) if self.balanced else None
        # Recomputation calls the router a second time; count each layer's routes once.
        if layer not in packed.counted_layers:
            packed.counted_layers.add(layer)
            self.accumulator.add_routes(layer, routes, own, packed.copies, imbalance)
        if imbalance is not None:
            # This leaves `weights` as they are, and adds the balance loss to their backward pass.
            weights = MoEAuxLossAutoScaler.apply(weights, imbalance)
        return weights, routing_map

    @torch.no_grad()
    def _own_choice(self, logits: Tensor) -> Tensor:
        """The experts that this router would choose without replay: [t, top-k]."""
        _, choice = topk_routing_with_score_function(
            logits,
            self.topk,
            use_pre_softmax=self.config.moe_router_pre_softmax,
            num_groups=self.config.moe_router_num_groups,
            group_topk=self.config.moe_router_group_topk,
            score_function=self.score_function,
            expert_bias=self.expert_bias,
            dense_output=True,
        )
        return choice

    def _imbalance(self, logits: Tensor, routes: Tensor, packed: PackedSequences) -> Tensor:
        """DeepSeek-V3's sequence-wise balance loss, summed over this rank's tokens: 1 each when balanced.

        Megatron's own losses count within a micro-batch, so their gradient changes with the packing. See
        "DeepSeek-V3 Technical Report", arXiv:2412.19437.
        """
        # A shared row counts in each of its sequences, which are those from `first` up to `stop`. So sums
        # over a sequence's rows, and over a row's sequences, are both differences of running sums.
        first, stop = packed.first_sequence, packed.first_sequence + packed.copies
        chosen = torch.zeros_like(logits).scatter_(1, routes, 1.0)  # [t, experts]
        changes = chosen.new_zeros(packed.sequences + 1, self.num_experts)
        counts = changes.index_add_(0, first, chosen).index_add_(0, stop, chosen, alpha=-1).cumsum(0)
        dist.all_reduce(counts, group=self.tp_cp_group)  # a sequence's tokens lie on all TP and CP ranks
        shares = counts.double() / counts.sum(1, keepdim=True).clamp(min=1)  # [sequences + 1, experts]
        before = shares.cumsum(0) - shares
        if self.score_function == "sigmoid":  # the softmax below is then each sigmoid over their sum
            logits = torch.nn.functional.logsigmoid(logits)
        elif self.score_function == "sqrtsoftplus":
            logits = torch.nn.functional.softplus(logits).log() / 2
        return self.num_experts * ((before[stop] - before[first]).float() * logits.softmax(1)).sum()
