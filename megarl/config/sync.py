"""The config section for sending weights to the servers."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from megarl.config.section import Section


class SyncConfig(Section):
    transport: Literal["sharded", "broadcast", "disk"] = "sharded"
    """How weights reach the servers. `broadcast` and `disk` work without megarl installed on them."""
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
