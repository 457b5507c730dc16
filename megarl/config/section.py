"""What all config sections share."""

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt


class Section(BaseModel):
    """A part of the config. The docstring under each key is its line in the manual."""

    # Strict, so that `true` is not taken for 1. Hence paths are `str`, and sequences are `list`.
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,  # most of a run's processes are handed a config, and never validate one
    )


class Every(Section):
    """A period in steps, epochs or seconds. Where several are set, whichever passes first counts."""

    steps: PositiveInt | None = None
    """Due after this many steps."""
    epochs: PositiveInt | None = None
    """Due after this many passes over the training prompts."""
    seconds: PositiveFloat | None = None
    """Due after this much running time."""
