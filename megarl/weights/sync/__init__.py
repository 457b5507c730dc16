"""Sending the learner's weights to SGLang servers."""
