"""Reading a JSONL file of prompts."""

import hashlib
import json
import tempfile
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.config.data import DataConfig
from megarl.errors import MegarlError
from megarl.textfiles import encoding_of

MAX_ROW_CHARACTERS = 64 << 20


@dataclass(frozen=True)
class Prompt:
    id: int | str
    content: str | list[dict[str, Any]]  # text, or chat messages
    row: dict[str, Any]


class PromptFile:
    """The rows of a file, each checked once and then fetched by number.

    They are kept in a private temporary copy, so memory stays small and a file that is edited
    during a run does not change the run.
    """

    def __init__(self, path: Path, data: DataConfig) -> None:
        self.path = path
        self._prompt_key = data.prompt_key
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array("q", [0])
        self._columns: dict[str, int | None] = {}  # the first row that lacks each, if any does
        digest, lines_by_id = hashlib.blake2b(digest_size=16), dict[int | str, int]()
        for number, line in self._lines():
            row = self._parse(line, number)
            self._note_columns(row, number)
            if "id" in row and (first := lines_by_id.setdefault(row["id"], number)) != number:
                raise MegarlError(f"{path}, line {number}: id {row['id']!r:.80} is also on line {first}")
            encoded = line.encode()
            digest.update(encoded)
            self._offsets.append(self._offsets[-1] + self._copy.write(encoded))
        if not self:
            raise MegarlError(f"{path} holds no prompts")
        if lines_by_id and (lacking := self._columns["id"]):
            raise MegarlError(f"{path}, line {lacking}: there is no id, though other rows have one")
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, number: int) -> Prompt:
        start, end = self._offsets[number], self._offsets[number + 1]
        self._copy.seek(start)
        row = json.loads(self._copy.read(end - start))
        return Prompt(row.get("id", number), row[self._prompt_key], row)

    def lacks(self, column: str) -> str | None:
        """Where the column is first missing, or None if every row has it."""
        if column not in self._columns:
            return f"{self.path} has no column {column!r}, only {_listed(self._columns)}"
        line = self._columns[column]
        return f"{self.path}, line {line} has no {column!r}" if line else None

    def _lines(self) -> Iterator[tuple[int, str]]:
        number = 0
        try:
            with self.path.open(encoding=encoding_of(self.path), errors="surrogateescape") as file:
                while line := file.readline(MAX_ROW_CHARACTERS + 1):
                    number += 1
                    if len(line) > MAX_ROW_CHARACTERS:
                        limit = f"{MAX_ROW_CHARACTERS:,} characters"
                        raise MegarlError(f"{self.path}, line {number}: a row may have at most {limit}")
                    line.encode()  # fails on the bytes that could not be decoded
                    # Files that were joined with `cat` have a byte-order mark at each seam.
                    if text := line.lstrip("\ufeff").strip(" \t\n\x1a"):
                        yield number, text
        except UnicodeError:
            raise MegarlError(f"{self.path}, line {number or 1}: this is not UTF-8 text") from None
        except OSError as error:
            raise MegarlError(f"cannot read {self.path}: {error.strerror}") from None

    def _parse(self, line: str, number: int) -> dict[str, Any]:
        problem: str | None
        try:
            row = json.loads(line)
            problem = _row_problem(row, self._prompt_key)
        except json.JSONDecodeError as error:
            problem = f"{error.msg} at column {error.colno}; each line must be one JSON object"
        except (RecursionError, ValueError):
            problem = "the row is nested too deeply, or holds a number that is too long"
        if problem:
            raise MegarlError(f"{self.path}, line {number}: {problem}")
        return row

    def _note_columns(self, row: dict[str, Any], number: int) -> None:
        if not self:
            self._first_line = number
        if row.keys() != self._columns.keys():
            for name in row.keys() - self._columns.keys():
                self._columns[name] = self._first_line if self else None
            for name in self._columns.keys() - row.keys():
                self._columns[name] = self._columns[name] or number


def _row_problem(row: object, prompt_key: str) -> str | None:
    if not isinstance(row, dict):
        return "each line must be one JSON object"
    if prompt_key not in row:
        return f"there is no {prompt_key!r}, only {_listed(row)}; set data.prompt_key"
    if "id" in row and type(row["id"]) not in (int, str):
        return f"an id must be a whole number or text, not {row['id']!r:.80}"
    content = row[prompt_key]
    if not content:
        return f"{prompt_key!r} is empty"
    if isinstance(content, str) or (isinstance(content, list) and all(map(_is_message, content))):
        return None
    return f"{prompt_key!r} must be text, or a list of messages that each have a role and content"


def _is_message(message: object) -> bool:
    return (
        isinstance(message, dict) and "role" in message and ("content" in message or "tool_calls" in message)
    )


def _listed(columns: dict[str, Any]) -> str:
    return ", ".join(f"{name!r:.40}" for name in sorted(columns)[:20]) or "nothing"
