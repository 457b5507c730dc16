"""Measuring the policy on held-out prompts."""
