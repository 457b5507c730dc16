"""The Megatron learner. On a CPU, call `megarl.cpu.megatron.install()` before importing it."""

from megarl.learner.learner import Learner

__all__ = ["Learner"]
