"""The manual speaks only of what exists."""

import re

import pytest
import typer

from megarl.cli import app
from megarl.config.schema import Config
from megarl.config.validation import keys
from tests.support.runs import ROOT
from tools import document_config

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FILE_ENDINGS = ("json", "jsonl", "yaml", "py", "safetensors", "md", "html", "log", "parquet", "csv")


def test_the_table_of_keys_is_current():
    assert document_config.PAGE.read_text() == document_config.page(), "run tools/document_config.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_keys_commands_and_links_exist(page):
    text, known = page.read_text(), dict(keys())
    free_form = tuple(f"{key}." for key, info in known.items() if "dict" in str(info.annotation))
    for key in re.findall(rf"[` ]((?:{'|'.join(Config.model_fields)})(?:\.\w+)+)[`=:]", text):
        is_tensor = key.endswith((".weight", ".bias"))
        assert key in known or key.startswith(free_form) or key.endswith(FILE_ENDINGS) or is_tensor, key
    commands = typer.main.get_command(app).commands
    assert set(re.findall(r"(?:^|`| {4})megarl ([a-z]+)(?= [\w.-]*[.A-Z]|`)", text, re.MULTILINE)) <= set(
        commands
    )
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists(), link
