"""The config section for training low-rank adapters."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from megarl.config.section import Section


class LoraConfig(Section):
    """`lora`: train a low-rank update of some matrices, and freeze the model itself."""

    rank: Annotated[int, Field(ge=0, le=1024)] = 0
    """The rank of each matrix's update; 0 trains the whole model."""
    alpha: PositiveFloat | None = None
    """The update is multiplied by `alpha` / `rank`; null is the rank."""
    targets: Annotated[list[str], Field(min_length=1)] | None = None
    """The ends of the matrices' names, as `[q_proj, "experts.*"]`; null is every projection, experts too."""

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank
