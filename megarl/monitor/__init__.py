"""Showing and recording how a run is going."""
