import json

import pytest

from megarl.config.data import DataConfig
from megarl.errors import MegarlError
from megarl.prompts import files
from megarl.prompts.files import PromptFile

ROWS = [
    {"prompt": "é\u2028 1+1", "label": 2},
    {"prompt": [{"role": "user", "content": "hi"}], "label": "x", "level": 3},
]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(tmp_path, content):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return PromptFile(path, DataConfig(train=str(path)))


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.rstrip(),
        "\n" + TEXT.replace("\n", "\r\n \r\n"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
    ],
    ids=["clean", "no final newline", "CRLF and blank lines", "BOM", "UTF-16"],
)
def test_ordinary_variants_read_alike(tmp_path, content):
    file = read(tmp_path, content)
    assert [(file[i].id, file[i].row) for i in range(len(file))] == list(enumerate(ROWS))
    assert file.fingerprint == read(tmp_path, TEXT).fingerprint != read(tmp_path, TEXT + TEXT).fingerprint


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "holds no prompts"),
        (TEXT + '{"prompt": "cut', "line 3: Unterminated string"),
        (json.dumps(ROWS), "line 1: each line must be one JSON object"),
        ('{"question": "a"}', "there is no 'prompt', only 'question'; set data.prompt_key"),
        ('{"prompt": ""}', "is empty"),
        ('{"prompt": ["a"]}', "list of messages"),
        ('{"prompt": "a", "id": 1}\n{"prompt": "b", "id": 1}', "line 2: id 1 is also on line 1"),
        ('{"prompt": "a"}\n{"prompt": "b", "id": 0}', "line 1: there is no id"),
        ('{"prompt": "a", "id": [1]}', "an id must be"),
        (TEXT.encode() + '{"prompt": "é"}'.encode("latin-1"), "line 3: this is not UTF-8"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, expected):
    with pytest.raises(MegarlError, match=expected):
        read(tmp_path, content)


def test_an_enormous_row_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 100)
    with pytest.raises(MegarlError, match="line 3: a row may have at most 100"):
        read(tmp_path, TEXT + json.dumps({"prompt": "a" * 100}))


def test_it_knows_where_a_column_is_missing(tmp_path):
    file = read(tmp_path, TEXT)
    assert file.lacks("label") is None
    assert "line 1 has no 'level'" in file.lacks("level")


def test_editing_the_file_does_not_change_a_run(tmp_path):
    file = read(tmp_path, '{"prompt": "a", "id": "first"}')
    file.path.write_text("")
    assert (file[0].id, file[0].content) == ("first", "a")
