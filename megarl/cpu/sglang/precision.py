"""Weights that SGLang keeps in bfloat16 for the sake of a GPU kernel, whatever the server's dtype."""

import functools
from typing import Any

import torch


def keep_in_model_dtype(module: Any, name: str) -> None:
    """Give each instance's parameter `name` the dtype of the rest, so that a float32 server is exact."""
    build = module.__init__

    @functools.wraps(build)
    def build_and_widen(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        weight = self.get_parameter(name)
        weight.data = weight.data.to(torch.get_default_dtype())  # SGLang sets that while it builds a model

    module.__init__ = build_and_widen
