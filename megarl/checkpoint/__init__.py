"""Saving all that a run needs in order to go on, and going on from it."""
