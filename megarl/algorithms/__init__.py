"""Advantages and losses as small pure functions. Only the losses import torch."""
