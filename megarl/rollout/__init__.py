"""Generating, scoring, buffering and packing the samples that the learner trains on."""
