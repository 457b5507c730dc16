"""Measures what prefix sharing saves, and what it costs, through the real packer and learner on a CPU.

Two learners with the same random weights, one with sharing and one without, take turns on the same sequences.
A step's time is its packing and its training. docs/performance.md has the method.
"""
