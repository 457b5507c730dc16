"""The config sections that describe prompts and rewards."""

from pydantic import PositiveFloat

from megarl.config.section import Section


class DataConfig(Section):
    train: str
    """A JSONL file of training prompts."""
    eval: str | None = None
    """A JSONL file of held-out prompts."""
    prompt_key: str = "prompt"
    """The column that holds a string or a list of chat messages."""
    label_key: str = "label"
    """The column that a reward function receives as `label`."""


class RewardConfig(Section):
    function: str
    """`pkg.module:fn` or `file.py:fn`."""
    timeout: PositiveFloat = 600.0
    """Seconds that scoring one response may take."""
