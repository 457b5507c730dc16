"""The config section for sending weights to the servers."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from megarl.config.section import Section

type LinkKind = Literal["nccl", "gloo"]
type PauseMode = Literal["abort", "in_place"]


class SyncConfig(Section):
    """`sync`: how each policy version's weights reach the servers."""

    transport: Literal["sharded", "broadcast", "disk"] = "sharded"
    """How weights reach the servers. `broadcast` and `disk` work without megarl installed on them."""
    link: Literal["nccl", "gloo"] | None = None
    """Carries `sharded` and `broadcast`. `gloo` uses host memory. null: `gloo` on a CPU or colocated."""
    pause: Literal["abort", "in_place"] = "abort"
    """What a sync does to running requests. `in_place` keeps their cache, and `abort` makes it anew."""
    delta: bool = False
    """Send only the elements that changed. Needs `sharded`, and a second copy of each rank's weights."""
    bucket_mb: Annotated[float, Field(gt=0, le=2048)] = 256.0
    """The MiB of weights that a rank packs at a time. 4 when `run.device` is `cpu`, to stay in its cache."""
    timeout: PositiveFloat = 300.0
    """Seconds that a server may take over any one phase of an update before it counts as failed."""
    max_logprob_gap: PositiveFloat | None = 0.25
    """Stop if learner and servers differ by more than this, on average, in a fresh token's logprob."""

    @model_validator(mode="after")
    def _delta_needs_shards(self) -> Self:
        if self.delta and self.transport != "sharded":
            raise ValueError(f"sync.delta needs sync.transport: sharded, not {self.transport}")
        return self

    def link_on(self, device: str) -> LinkKind:
        """The link of a learner on this `run.device`."""
        return self.link or ("nccl" if device == "cuda" else "gloo")

    def problems_on(self, device: str) -> list[str]:
        """What cannot work with this `run.device`."""
        if self.link == "nccl" and device != "cuda":
            return [f"sync.link: nccl needs GPUs, and run.device is {device}; set sync.link to gloo or null"]
        return []
