"""Reinforcement-learning post-training of mixture-of-experts language models."""

from typing import Any


def __getattr__(name: str) -> Any:
    """`run` and `__version__`, imported on first use, since every process of a run imports this package."""
    if name == "run":
        from megarl.job.from_python import run

        return run
    if name == "__version__":
        from megarl.config.distribution import version

        return version()
    raise AttributeError(f"module 'megarl' has no attribute {name!r}")
