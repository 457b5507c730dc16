"""The prompts of one file."""

import hashlib
import tempfile
from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from megarl.config.data import DataConfig
from megarl.data import columns, row_checks
from megarl.data.formats import read_rows, suffix_of
from megarl.data.formats.json_rows import decode
from megarl.data.formats.rows import BadRow, stored_messages
from megarl.data.messages import Message, ToolSchema, UnusableMessage, tool_schemas
from megarl.data.row_store import RowStore
from megarl.errors import MegarlError


@dataclass(frozen=True)
class Prompt:
    """One row of a data file, with its prompt and label picked out."""

    id: int | str  # the row's id, or else its number in the file
    content: str | list[Message]  # text, or chat messages as the row has them
    row: dict[str, Any]  # all its columns
    label: Any = None
    tools: list[ToolSchema] = field(default_factory=list)  # those that the row offers to the model
    place: str = ""  # where a person finds the row, such as `train.jsonl, line 7`

    answer: Message | None = None  # with `data.answered`, the assistant's message that the row ended with

    @property
    def name(self) -> str:
        """How a message to the user refers to this prompt."""
        return f"prompt {self.id!r}" + (f" ({self.place})" if self.place else "")


class PromptFile:
    """The rows of a file, each checked once and then fetched by number from a `RowStore`.

    A row that is surely wrong raises an error. What the user may have meant is noted in `warnings`.
    """

    def __init__(self, path: Path, data: DataConfig, store: RowStore | None = None) -> None:
        self.path, self._data, self._store = path, data, store or RowStore()
        self.warnings: dict[str, str] = {}  # the first of each kind
        self.unusable: str | None = None  # the first row with a message that the model cannot be given
        self.mangled_label: str | None = None  # the first row with a label that no answer could equal
        self.prompt_hashes = array("q")  # for finding a prompt in another file, within this process
        self._parquet, self._id_key = suffix_of(path) == ".parquet", data.id_key
        self._offsets = array("q", [self._store.size])  # where each row begins, and the last one ends
        self._lines = array("q")  # each row's line in the user's file, for messages
        self._id_hashes = array("q")  # for finding duplicates; far smaller than the ids
        self._columns: dict[str, int | None] = {}  # for each column, the first line that lacks it, if any
        self._unlabelled: int | None = None  # the first line without a label
        self.has_answers, self._all_answered = False, True  # whether some rows, or all, end with an answer
        digest = hashlib.blake2b(digest_size=16)
        try:
            for line, row, encoded in read_rows(path, columns.prompt_keys(data), columns.label_keys(data)):
                self._check(row, line)
                digest.update(encoded)
                self._store.append(encoded)
                self._offsets.append(self._store.size)
                self._lines.append(line)
            self._store.flush()
            self._check_named_columns()
            self._check_ids()
        except BadRow as bad:
            raise MegarlError(f"{self._at(bad.number)}: {bad.problem}") from None
        except OSError as error:
            folder = tempfile.gettempdir()
            raise MegarlError(f"cannot copy {path} into {folder}: {error.strerror}; set TMPDIR") from None
        if not self:
            raise MegarlError(f"{path} holds no prompts")
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, number: int) -> Prompt:
        row = decode(self._store.read(self._offsets[number], self._offsets[number + 1]))
        content = stored_messages(columns.fetch(row, self._prompt), self._lines[number])
        tools = tool_schemas(row.get(self._data.tools_key)) or []
        if self._parquet:
            content, tools = _without_nulls(content), _without_nulls(tools)
        if isinstance(content, list):  # Exports of a table give each message every key that any has.
            content = [{k: v for k, v in m.items() if v is not None or k == "content"} for m in content]
        label = columns.fetch(row, self._label) if self._label else None
        content, answer = self._without_answer(content)
        label = answer.get("content") if answer and label is None else label
        return Prompt(row.get(self._id_key, number), content, row, label, tools, self.place(number), answer)

    def place(self, number: int) -> str:
        """Where a person finds that row, such as `train.jsonl, line 7`."""
        return self._at(self._lines[number])

    def lacks(self, column: str) -> str | None:
        """A message that says where the column is first missing, or None if every row has it."""
        if column not in self._columns:
            return f"{self.path} has no column {column!r}, only {columns.listed(self._columns)}"
        line = self._columns[column]
        return f"{self._at(line)} has no {column!r}" if line else None

    def lacks_label(self) -> str | None:
        """A message that says where the label is first missing, or None if every row has one."""
        if self._all_answered:
            return None
        if self._label is None:
            return self.lacks(self._data.label_key)
        return f"{self._at(self._unlabelled)} has no {'.'.join(self._label)!r}" if self._unlabelled else None

    def _at(self, line: int) -> str:
        return f"{self.path}, {'row' if self._parquet else 'line'} {line}"

    def _without_answer(self, content: Any) -> tuple[Any, Message | None]:
        """The prompt, and with `data.answered` the assistant's message that it ends with, if it does."""
        if self._data.answered and isinstance(content, list) and row_checks.ends_with_answer(content):
            return content[:-1], content[-1]
        return content, None

    def _warn(self, kind: str, line: int, warning: str) -> None:
        if kind not in self.warnings:
            self.warnings[kind] = f"{self._at(line)}: {warning}"

    def _check(self, row: Any, line: int) -> None:
        """Check a row's prompt, label and id, and note which columns it lacks."""
        if type(row) is not dict:
            raise BadRow(line, "each row must be one JSON object")
        if not self._lines:
            self._learn_layout(row, line)
        content, answer = self._without_answer(stored_messages(columns.fetch(row, self._prompt), line))
        self._all_answered &= answer is not None
        self.has_answers |= answer is not None
        if (type(content) is not str or not content.strip()) and (
            problem := row_checks.messages_problem(content)
        ):
            raise BadRow(line, f"{'.'.join(self._prompt)!r} {problem}")
        self._check_meaning(content, row, line)
        if self._id_key in row:
            if type(name := row[self._id_key]) in (int, str):
                self._id_hashes.append(hash(name))
            else:
                self._number_rows(line, f"an id must be a whole number or text, not {name!r:.80}")
        if row.keys() != self._columns.keys():
            for name in row.keys() - self._columns.keys():
                self._columns[name] = self._lines[0] if self._lines else None
            for name in self._columns.keys() - row.keys():
                self._columns[name] = self._columns[name] or line

    def _check_meaning(self, content: str | list[Message], row: dict[str, Any], line: int) -> None:
        """Note what in a row's prompt and label would not be used as it is meant."""
        try:
            messages = row_checks.text_messages(content, row)
        except UnusableMessage as error:
            self.unusable, messages = self.unusable or f"{self._at(line)}: {error}", []
        self.prompt_hashes.append(
            hash(tuple(m["content"].strip() for m in messages if m["role"] != "system"))
        )
        label = columns.fetch(row, self._label) if self._label else None
        if not self._unlabelled and label in (None, ""):
            self._unlabelled = line
        if not self.mangled_label and (problem := row_checks.label_problem(label)):
            self.mangled_label = f"{self._at(line)}: {problem}"
        doubts = row_checks.prompt_doubts(messages, row, self._data.tools_key)
        for kind, warning in (*doubts, *row_checks.label_doubts(label)):
            self._warn(kind, line, warning)

    def _learn_layout(self, row: dict[str, Any], line: int) -> None:
        """Find the prompt and the label in the first row. All other rows are read in the same places."""
        prompt = columns.locate(row, columns.prompt_keys(self._data))
        if prompt is None:
            found = f"there is no {self._data.prompt_key!r}, only {columns.listed(row)}"
            raise BadRow(line, f"{found}; set data.prompt_key")
        self._prompt, self._label = prompt, columns.locate(row, columns.label_keys(self._data))
        if self._label is None and self._data.label_key != "label":
            found = f"the row has no column {self._data.label_key!r}, only {columns.listed(row)}"
            raise BadRow(line, f"{found}; set data.label_key")

    def _number_rows(self, line: int, why: str) -> None:
        """Give up the file's ids, which do not tell its rows apart. Only logs and reports use them."""
        self._warn("ids", line, f"{why}, so this file's rows are named by their numbers; see data.id_key")
        self._id_key = None

    def _check_named_columns(self) -> None:
        for key, name in (("id_key", self._data.id_key), ("tools_key", self._data.tools_key)):
            if self and name not in (None, DataConfig.model_fields[key].default, *self._columns):
                self._warn(key, self._lines[0], f"no row has the column {name!r} that data.{key} names")

    def _check_ids(self) -> None:
        """Keep the ids only if every row has one, and no two are equal."""
        if self._id_key and (lacking := self._columns.get(self._id_key)):
            self._number_rows(lacking, "there is no id, though other rows have one")
        hashes = np.frombuffer(self._id_hashes, np.int64)
        values, counts = np.unique(hashes, return_counts=True)
        lines: dict[int | str, int] = {}
        # Only rows whose hash occurs twice are read again, to compare their real ids.
        for number in np.flatnonzero(np.isin(hashes, values[counts > 1])).tolist():
            if self._id_key is None:
                break
            name, line = self[number].id, self._lines[number]
            if (first := lines.setdefault(name, line)) != line:
                self._number_rows(line, f"id {name!r:.80} is also on line {first}")
        del hashes, self._id_hashes


def _without_nulls(value: Any) -> Any:
    """Drop the null fields at every depth. Parquet gives each tool or call the parameters of all others."""
    if isinstance(value, dict):
        return {
            key: _without_nulls(item) for key, item in value.items() if item is not None or key == "content"
        }
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
