"""Reading `rollout.servers.args` as SGLang's parser will, without importing SGLang, which takes seconds.

The table of flags is written by tools/list_sglang_flags.py, and a test holds it equal to the parser.
"""

import contextlib
import difflib
import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from megarl.config.rollout import ServersConfig
from megarl.config.server_flags import flag_name
from megarl.models.blocks.sizes import ServerRanks

TABLE = Path(__file__).with_suffix(".json")
_SUFFIXES = {"k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_SUFFIXES |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


@dataclass(frozen=True)
class Flag:
    """One spelling of one of SGLang's command-line flags."""

    sets: str  # the field of `ServerArgs`, which is also its name in `/server_info`
    nargs: int | str | None = None  # as in argparse: 0 is a switch, and None takes one value
    type: str = "str"  # or int, float, or size: an int that may be written as 32k
    choices: list[str] | None = None
    removed: str | None = None  # SGLang's message for a flag that it no longer takes


def find_flag(spelling: str) -> Flag:
    """The flag with this name or, as argparse allows, the only one that begins so. Raises `ValueError`."""
    name, flags = flag_name(spelling), _flags()
    matches = [name] if name in flags else [known for known in flags if known.startswith(name)]
    if len(matches) == 1:
        return flags[matches[0]]
    nearest = difflib.get_close_matches(name.lower(), matches or flags, n=1, cutoff=0 if matches else 0.6)
    raise ValueError("is not a flag of SGLang" + (f"; did you mean {nearest[0]}?" if nearest else ""))


def parse_flag(spelling: str, value: Any) -> tuple[str, Any]:
    """The field of `ServerArgs` that a flag sets, and its value.

    Raises `ValueError` with a message that reads on from the flag's name, such as "needs a value, not true".
    """
    flag = find_flag(spelling)
    if flag.removed:
        raise ValueError(f"cannot be set: {flag.removed}")
    if value is True:
        if flag.nargs not in (0, "?", "*"):
            raise ValueError("needs a value, not true")
        return flag.sets, True
    if flag.nargs == 0:
        raise ValueError(f"must be true or false, not {value!r:.80}")
    items = value if isinstance(value, list) else [value]
    if flag.nargs == "*" or (flag.nargs == "+" and items):
        return flag.sets, [_convert(flag, item) for item in items]
    if len(items) != 1:
        raise ValueError(f"cannot take {len(items)} values")
    return flag.sets, _convert(flag, items[0])


def given_flags(args: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that reach the command line. One that is false or null is left out."""
    return {spelling: value for spelling, value in args.items() if value is not False and value is not None}


def server_ranks(servers: ServersConfig) -> ServerRanks:
    return ServerRanks(servers.tp, servers.ep, server_settings(servers.args))


def server_settings(args: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that `rollout.servers.args` sets, by SGLang's names. Invalid flags are left out."""
    fields = []
    for spelling, value in given_flags(args).items():
        with contextlib.suppress(ValueError):
            fields.append(parse_flag(spelling, value))
    return dict(fields)


@functools.cache
def _flags() -> dict[str, Flag]:
    return {name: Flag(**{"sets": name} | entry) for name, entry in json.loads(TABLE.read_bytes()).items()}


def _convert(flag: Flag, item: Any) -> Any:
    """Check one value against the flag's choices, and convert it to the flag's type."""
    text = str(item)
    if flag.choices and text not in flag.choices:
        raise ValueError(f"must be one of {', '.join(flag.choices)}, not {item!r:.80}")
    if flag.type == "str":
        return item
    if flag.type == "size" and (size := re.fullmatch(r"(\d+)([KMGT]i)|(\d+(?:\.\d+)?)([kMGT])", text)):
        return int(Decimal(size[1] or size[3]) * _SUFFIXES[size[2] or size[4]])
    try:
        return float(text) if flag.type == "float" else int(text)
    except ValueError:
        kind = "a number" if flag.type == "float" else "a whole number"
        raise ValueError(f"must be {kind}, not {item!r:.80}") from None
