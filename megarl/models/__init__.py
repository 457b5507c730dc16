"""Model families: what `config.json` says of a model, and what its tensors are called. Imports no torch."""

from megarl.models.architecture import Architecture
from megarl.models.families import read_architecture
from megarl.models.tensors import Layout, Part

__all__ = ["Architecture", "Layout", "Part", "read_architecture"]
