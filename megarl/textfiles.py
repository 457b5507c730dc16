"""Telling how a user's text file is encoded."""

import codecs
from pathlib import Path


def encoding_of(path: Path) -> str:
    """UTF-16 if the file starts with that byte-order mark, and otherwise UTF-8 with or without one."""
    with path.open("rb") as file:
        return "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
