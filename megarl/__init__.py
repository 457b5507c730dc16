"""Reinforcement-learning post-training of mixture-of-experts language models."""
