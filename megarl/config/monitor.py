"""The config sections that describe how a run is measured and shown."""

from pydantic import PositiveFloat

from megarl.config.section import Every, Section


class EvalConfig(Section):
    every: Every = Every(steps=50)
    """When `data.eval` is evaluated, besides step 0 and the end."""


class MonitorConfig(Section):
    dump_samples: bool = False
    """Write every trained sequence to `samples/`."""
    stall_seconds: PositiveFloat = 300.0
    """Say what the run is waiting for whenever one phase has lasted this much longer."""
