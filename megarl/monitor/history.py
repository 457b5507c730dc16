"""A JSONL file whose lines each belong to a step."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


class History:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, step: int, lines: list[Mapping[str, Any]]) -> None:
        if lines:
            with self.path.open("a") as file:
                file.writelines(json.dumps({"step": step} | _finite(line)) + "\n" for line in lines)
                file.flush()
                os.fsync(file.fileno())  # a checkpoint must never be ahead of its history

    def read(self) -> list[dict[str, Any]]:
        return [values for _, values in self._lines()]

    def keep_through(self, step: int) -> None:
        """Remove later steps' lines, and one that a crash left half written."""
        if self.path.exists():
            os.truncate(
                self.path, max((end for end, values in self._lines() if values["step"] <= step), default=0)
            )

    def _lines(self) -> Iterator[tuple[int, dict[str, Any]]]:
        if self.path.exists():
            with self.path.open("rb") as file:
                for line in iter(file.readline, b""):
                    if line.endswith(b"\n") and line.strip():
                        yield file.tell(), json.loads(line)


def _finite(line: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
