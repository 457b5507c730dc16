"""Launching ranks, and starting Ray on each node."""
