"""gpt-oss's experts, which have biases and clamp their activations."""

from collections.abc import Iterator
from dataclasses import dataclass

from megarl.config.learner import ParallelConfig
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.sizes import Footprint, PassSizes
from megarl.models.tensors import TensorLayout, transposed, whole


@dataclass(frozen=True)
class ClampedExperts(Experts):
    """down((up + 1) * gate * sigmoid(1.702 gate)), with gate at most `limit`, and up within it on both sides.

    The files hold [experts, in, out], with gate and up in alternate columns. Our weight's rows alternate too.
    """

    limit: float = 7.0

    def tensors(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        own, fc, count = f"{layer}mlp.", "mlp.experts.experts.linear_fc", self.count
        return {
            "pre_mlp_layernorm.weight": whole(f"{layer}post_attention_layernorm.weight", hidden),
            "mlp.router.weight": whole(f"{own}router.weight", count, hidden),
            "mlp.router.bias": whole(f"{own}router.bias", count),
            f"{fc}1.weight": transposed(f"{own}experts.gate_up_proj", count, 2 * self.width, hidden),
            f"{fc}1.bias": whole(f"{own}experts.gate_up_proj_bias", count, 2 * self.width),
            f"{fc}2.weight": transposed(f"{own}experts.down_proj", count, hidden, self.width),
            f"{fc}2.bias": whole(f"{own}experts.down_proj_bias", count, hidden),
        }

    def spellings(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        return {}

    def learner_problems(self, parallel: ParallelConfig) -> Iterator[str]:
        yield from super().learner_problems(parallel)
        if parallel.etp > 1:
            yield f"parallel.etp is {parallel.etp}, but Megatron cannot divide experts that have biases"

    def footprint(self, sizes: PassSizes) -> Footprint:
        plain = super().footprint(sizes)  # the steps of its activation are kept too, on both back ends
        inner = sizes.own_tokens * self.top_k * self.width * sizes.width
        matrices = self.count / sizes.config.parallel.ep * 2 * self.width * sizes.hidden_size * sizes.width
        return Footprint(plain.kept + 5 * inner, plain.transient + matrices)
