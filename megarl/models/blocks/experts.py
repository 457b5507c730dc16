"""Routed experts, with or without a shared one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from megarl.config.learner import ParallelConfig
from megarl.models.blocks.block import FP8_BLOCK, Block, Fp8Layer, undivided
from megarl.models.blocks.dense_mlp import swiglu
from megarl.models.blocks.sizes import FLOAT32, Footprint, PassSizes, ServerRanks
from megarl.models.tensors import TensorLayout, stacked, whole


@dataclass(frozen=True)
class ExpertNames:
    """What the published checkpoints call the tensors of a layer's MoE block."""

    block: str = "mlp"
    router: str = "gate"
    # Three names: the gate, up and down of each expert. Two names: tensors that each hold all experts.
    matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    # The block and router in transformers 5, which always holds all experts in two tensors.
    fused_block: str = "mlp"
    fused_router: str = "gate"
    norm: str = "post_attention_layernorm"
    bias: str = "gate.e_score_correction_bias"  # within the block


@dataclass(frozen=True)
class Experts(Block):
    """A mixture-of-experts MLP: a router sends each token to `top_k` of `count` gated MLPs."""

    count: int
    top_k: int
    width: int
    shared_width: int = 0  # of a further MLP that every token goes through; 0: there is none
    score: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    normalize: bool = True  # the chosen experts' weights add up to 1
    scale: float = 1.0  # a factor on those weights
    biased: bool = False  # a bias on the scores decides the choice, but not the weights
    groups: int = 1  # the experts fall into this many groups
    top_groups: int = 1  # a token's experts all come from its best so many groups
    names: ExpertNames = field(default_factory=ExpertNames)

    @property
    def chooses(self) -> bool:
        """Whether the router chooses the experts, so that there are routes to record and replay."""
        return True

    @property
    def serves_fp8(self) -> bool:
        """Whether SGLang loads scales for them: it does for gated MLPs that have tensors of their own."""
        return len(self.names.matrices) == 3

    def tensors(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        block = f"{layer}{self.names.block}."
        router = f"{block}{self.names.router}."
        first, second = self.routed_matrices(block, hidden)
        tensors = {
            "pre_mlp_layernorm.weight": whole(f"{layer}{self.names.norm}.weight", hidden),
            "mlp.router.weight": whole(f"{router}weight", self.count, hidden),
            "mlp.experts.experts.linear_fc1.weight": first,
            "mlp.experts.experts.linear_fc2.weight": second,
        }
        if self.biased:
            bias = block + self.names.bias
            tensors["mlp.router.expert_bias"] = whole(bias, self.count, dtype="float32")
        if self.shared_width:
            first, second = self.shared_matrices(block, hidden)
            tensors["mlp.shared_experts.linear_fc1.weight"] = first
            tensors["mlp.shared_experts.linear_fc2.weight"] = second
        return tensors

    def spellings(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        block, tensors = f"{layer}{self.names.fused_block}.", self.tensors(layer, hidden)
        bias = {block + self.names.bias: tensors["mlp.router.expert_bias"]} if self.biased else {}
        return bias | {
            f"{block}{self.names.fused_router}.weight": tensors["mlp.router.weight"],
            f"{block}experts.gate_up_proj": tensors["mlp.experts.experts.linear_fc1.weight"],
            f"{block}experts.down_proj": tensors["mlp.experts.experts.linear_fc2.weight"],
        }

    def is_trained(self, key: str) -> bool:
        return not key.endswith("expert_bias")

    def learner_problems(self, parallel: ParallelConfig) -> Iterator[str]:
        yield from undivided(parallel, "tp", {"shared expert's width": self.shared_width})
        yield from undivided(parallel, "ep", {"number of experts": self.count})
        yield from undivided(parallel, "etp", {"expert width": self.width})

    def server_problems(self, server: ServerRanks) -> Iterator[str]:
        if self.count % server.ep:
            yield f"rollout.servers.ep ({server.ep}) must divide the experts, and the model has {self.count}"

    def learner_pieces(self, key: str, parallel: ParallelConfig, backend: str) -> int:
        if ".experts.experts." in key:
            return parallel.ep * parallel.etp
        return 1 if ".router." in key else super().learner_pieces(key, parallel, backend)

    def server_share(self, key: str, server: ServerRanks) -> float:
        all_to_all = server.flags.get("moe_a2a_backend", "none") != "none"
        replicated = "norm" in key or ".router." in key or (".shared_experts." in key and all_to_all)
        return 1 if replicated else 1 / server.tp

    def fp8_layers(self, server: ServerRanks) -> list[Fp8Layer]:
        def matrices(module: str) -> tuple[str, ...]:
            return f"mlp.{module}.linear_fc1.weight", f"mlp.{module}.linear_fc2.weight"

        if not self.serves_fp8:
            return []
        layers = [Fp8Layer(f"{self.names.block}.experts", matrices("experts.experts"), (self.width,))]
        if self.shared_width:
            keys, down = matrices("shared_experts"), self.shared_matrices("", 1)[1].parts[0].box.name
            share = self.shared_width * self.server_share(keys[0], server)
            layers.append(Fp8Layer(f"{self.names.block}.{down.partition('.')[0]}", keys, (share,)))
        return layers

    def fp8_problems(self, server: ServerRanks) -> Iterator[str]:
        yield from super().fp8_problems(server)
        # SGLang repeats the scales onto a finer grid if a rank's share cuts a block, but no finer than 32.
        if self.width % FP8_BLOCK:
            yield f"the experts are {self.width} wide, which is no multiple of {FP8_BLOCK}; set it to null"
        elif (share := self.width * server.ep / server.tp) % 32:
            yield f"a server's share of an expert is {share:g} wide, which is no multiple of 32; raise its ep"

    def footprint(self, sizes: PassSizes) -> Footprint:
        """The footprint with the all-to-all dispatcher, and an even load. DeepEP makes fewer copies."""
        config, hidden = sizes.config, sizes.hidden
        ep, etp = config.parallel.ep, config.parallel.etp
        sent = hidden * self.top_k  # a copy of each token for each of its experts
        received = sent * etp  # the ranks that divide an expert all need its tokens
        inner = sizes.own_tokens * self.top_k * self.width * sizes.width
        scores = sizes.own_tokens * self.count * FLOAT32
        shared = 3 * sizes.columns(self.shared_width)
        if shared and config.megatron.get("moe_shared_expert_overlap"):
            shared += sizes.gathered  # it then gathers its input early, and keeps that
        balance = 2 * scores if config.algorithm.aux_loss_coef else 0
        kept = 2 * hidden + scores + balance + shared + received + 3 * inner
        backward = 2 * inner + hidden
        if config.learner.backend == "torch" or config.lora.rank:
            # It keeps each step of the activation, and forms all its experts' weight gradients at once.
            kept += 2 * inner
            matrices = self.count / ep * 2 * self.width / etp * sizes.hidden_size * sizes.width
            backward += matrices + received
        # When the experts' output has been put back in order, the tokens as sent and as received still live.
        forward = sent * (2 if ep > 1 else 1) + 2 * received + scores + (hidden if shared else 0)
        if etp > 1:  # the output is then summed over those ranks in float32
            forward += (received + sent) / sizes.width * FLOAT32
        return Footprint(kept, max(forward, backward))

    def workspace(self, sizes: PassSizes) -> float:
        # The dispatcher keeps its last permutation, in 32-bit indices.
        return sizes.own_tokens * (2 * self.count + 1) * 4

    def token_multiply_adds(self, hidden: int) -> float:
        # Of the experts, which are stacked along a first axis, a token meets top-k.
        return sum(
            math.prod(layout.shape) * (self.top_k / self.count if ".experts.experts." in key else 1)
            for key, layout in self.tensors("", hidden).items()
            if key.endswith("weight") and len(layout.shape) > 1
        )

    def shared_matrices(self, block: str, hidden: int) -> tuple[TensorLayout, TensorLayout]:
        """The layouts of the shared expert's two matrices. `block` begins their published names."""
        return swiglu(f"{block}shared_experts.", hidden, self.shared_width)

    def routed_matrices(self, block: str, hidden: int) -> tuple[TensorLayout, TensorLayout]:
        """The same for the routed experts, which are stacked."""
        names = self.names.matrices
        if len(names) == 2:
            return (
                whole(f"{block}{names[0]}", self.count, 2 * self.width, hidden),
                whole(f"{block}{names[1]}", self.count, hidden, self.width),
            )
        each = [swiglu(f"{block}experts.{i}.", hidden, self.width, names) for i in range(self.count)]
        return stacked(first for first, _ in each), stacked(second for _, second in each)
