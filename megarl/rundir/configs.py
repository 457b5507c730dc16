"""The configs that a run has trained with, and the differences between two of them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from megarl.config.schema import Config
from megarl.errors import MegarlError
from megarl.rundir.folder import RunFolder
from megarl.rundir.naming import step_name
from megarl.storage.atomic import write_atomically

_NAME = re.compile(r"(\d+)_after_step_(\d+)\.yaml")
_UNSET = object()


class ConfigHistory:
    """`config.yaml`, and in `config_history/` every config that has stood there.

    `002_after_step_000050.yaml` is the run's second config, which applied from step 51.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._latest, self._path = folder.config, folder.config_history

    def record(self, config: Config, step: int) -> None:
        """Make this the run's config for the steps after `step`."""
        text = OmegaConf.to_yaml(config.model_dump()).encode()
        self._path.mkdir(exist_ok=True)
        if self._latest.exists():
            found, entries = self._latest.read_bytes(), self._entries()
            if not entries:  # the first release kept no history
                self._add(f"after_{step_name(0)}", found)
            elif all(found != path.read_bytes() for path in self._path.glob("*.yaml")):
                self._add("edited", found)
        entries = self._entries()
        if not entries or entries[-1][0] > step or entries[-1][1].read_bytes() != text:
            self._add(f"after_{step_name(step)}", text)
        write_atomically(self._latest, text)

    def of_step(self, step: int) -> Config:
        """The config that trained this step. Raises if its file is gone or damaged."""
        *_, path = self._latest, *(path for after, path in self._entries() if after < step)
        try:
            return Config.model_validate(yaml.safe_load(path.read_bytes()))
        except (OSError, yaml.YAMLError, ValueError) as error:
            raise MegarlError(f"{path} cannot be read ({str(error).splitlines()[0]})") from error

    def _entries(self) -> list[tuple[int, Path]]:
        """Each config that the run has started with, oldest first, with the step that it came after."""
        names = filter(None, (_NAME.fullmatch(path.name) for path in self._path.glob("*.yaml")))
        return [(int(name[2]), self._path / name[0]) for name in sorted(names, key=lambda name: int(name[1]))]

    def _add(self, label: str, text: bytes) -> None:
        numbers = (path.name.partition("_")[0] for path in self._path.glob("*.yaml"))
        number = max(map(int, filter(str.isdecimal, numbers)), default=0) + 1
        write_atomically(self._path / f"{number:03d}_{label}.yaml", text)


def changed_settings(before: Config, now: Config) -> list[str]:
    """A line for each key whose value differs, such as `run.steps: 4 -> 12`."""
    return list(_changes("", before.model_dump(), now.model_dump()))


def flat_settings(text: str) -> dict[str, str]:
    """A `config.yaml`'s values as text, by dotted key. A file that a user has spoilt has none."""

    def leaves(key: str, value: Any) -> Iterator[tuple[str, str]]:
        if not isinstance(value, dict):
            yield key.removeprefix("."), _shown(value)
        for name, inner in value.items() if isinstance(value, dict) else ():
            yield from leaves(f"{key}.{name}", inner)

    try:
        return dict(leaves("", yaml.safe_load(text) or {}))
    except yaml.YAMLError:
        return {}


def _changes(key: str, before: Any, now: Any) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for name in before | now:
            inner = f"{key}.{name}" if key else name
            yield from _changes(inner, before.get(name, _UNSET), now.get(name, _UNSET))
    elif before != now:
        yield f"{key}: {_shown(before)} -> {_shown(now)}"


def _shown(value: Any) -> str:
    return "unset" if value is _UNSET else json.dumps(value, ensure_ascii=False, default=str)
