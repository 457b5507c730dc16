"""Errors whose message is the whole story, and which are shown without a traceback."""


class MegarlError(Exception):
    """A fault that the user can act on. The message names the cause."""


class ConfigError(MegarlError):
    """Everything that is wrong with a config, one problem per line."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        count = "a problem" if len(self.problems) == 1 else f"{len(self.problems)} problems"
        return "\n  - ".join([f"the config has {count}:", *self.problems])
