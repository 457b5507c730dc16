"""The config section for sending weights to the servers."""

from typing import Literal

from pydantic import PositiveFloat

from megarl.config.section import Section


class SyncConfig(Section):
    transport: Literal["sharded"] = "sharded"
    """How weights reach the servers."""
    bucket_mb: PositiveFloat = 256.0
    """The size of one message, in MiB."""
