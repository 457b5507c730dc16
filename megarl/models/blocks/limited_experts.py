"""DeepSeek-V4's experts, whose activations are clamped, and whose first layers are routed by a table."""

from dataclasses import dataclass

from megarl.config.learner import ParallelConfig
from megarl.models.blocks.dense_mlp import swiglu
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.sizes import Footprint, PassSizes, ServerRanks
from megarl.models.blocks.streams import Streams
from megarl.models.tensors import TensorLayout, whole


@dataclass(frozen=True, kw_only=True)
class LimitedExperts(Experts):
    """With a `table` of so many token ids, experts are looked up, and the router only weighs them."""

    limit: float
    table: int
    streams: Streams

    @property
    def chooses(self) -> bool:
        return not self.table

    @property
    def continues_stage(self) -> str | None:
        return "is routed by token ids, which only the first stage has" if self.table else None

    def tensors(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        inner = super().tensors(layer, hidden)
        if self.table:
            del inner["mlp.router.expert_bias"]
            inner["mlp.router.tid2eid"] = whole(
                f"{layer}ffn.gate.tid2eid", self.table, self.top_k, dtype="int32"
            )
        return self.streams.around(inner, f"{layer}hc_ffn_", hidden)

    def spellings(self, layer: str, hidden: int) -> dict[str, TensorLayout]:
        return {}

    def shared_matrices(self, block: str, hidden: int) -> tuple[TensorLayout, TensorLayout]:
        return swiglu(f"{block}shared_experts.", hidden, self.shared_width, self.names.matrices)

    def is_trained(self, key: str) -> bool:
        return super().is_trained(key) and not key.endswith("tid2eid")

    def takes_adapter(self, key: str) -> bool:
        return False

    def learner_pieces(self, key: str, parallel: ParallelConfig, backend: str) -> int:
        return 1 if "hyper_connection" in key else super().learner_pieces(key, parallel, backend)

    def server_share(self, key: str, server: ServerRanks) -> float:
        return 1 if "hyper_connection" in key else super().server_share(key, server)

    def footprint(self, sizes: PassSizes) -> Footprint:
        return self.streams.widen(super().footprint(sizes), sizes)
