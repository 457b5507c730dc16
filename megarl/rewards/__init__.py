"""Scoring responses."""

from megarl.rewards.maths import math_reward

__all__ = ["math_reward"]
