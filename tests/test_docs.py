"""The manual speaks only of what exists."""

import ast
import re
import tomllib
from itertools import chain

import pytest
import typer

from megarl.cli.commands import app
from megarl.config.foreign_keys import EQUIVALENTS
from megarl.config.schema import Config
from megarl.config.validation import keys
from tests.support.runs import ROOT
from tools import document_config

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FILE_ENDINGS = ("json", "jsonl", "yaml", "py", "safetensors", "md", "html", "log", "parquet", "csv")


def test_the_table_of_keys_is_current():
    assert document_config.PAGE.read_text() == document_config.page(), "run tools/document_config.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_config_keys_exist(page):
    text, known = page.read_text(), dict(keys())
    known |= dict.fromkeys(" ".join(chain(*EQUIVALENTS.values())).split() * (page.name == "migrating.md"))
    free_form = tuple(f"{key}." for key, info in keys() if "dict" in str(info.annotation))
    for key in re.findall(rf"[` ]((?:{'|'.join(Config.model_fields)})(?:\.\w+)+)[`=:]", text):
        is_tensor = key.endswith((".weight", ".bias"))
        assert key in known or key.startswith(free_form) or key.endswith(FILE_ENDINGS) or is_tensor, key


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_their_flags_exist(page):
    text, commands = page.read_text(), typer.main.get_command(app).commands
    blocks = [body for kind, body in re.findall(r"(?s)```(\w*)\n(.*?)```", text) if kind in ("", "sh")]
    code = "\n".join(blocks + re.findall(r"`([^`\n]+)`", text))
    for name, rest in re.findall(r'(?m)(?:^|")megarl ([a-z]+)([^#\n]*)', code):
        flags = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert set(re.findall(r" (--[a-z-]+)", rest)) <= flags, (name, rest)
        if name in ("train", "plan") and (recipe := re.match(r" ([a-z0-9-]+)(?: |$)", rest)):
            assert (ROOT / f"configs/{recipe[1]}.yaml").exists()
    for target in re.findall(r"(?m)^make ([a-z-]+)", code):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    for path in re.findall(r"\b(?:tools|configs|tests|megarl)/[\w/.-]+\.(?:py|yaml|sh)\b", code):
        assert (ROOT / path).exists() or "NAME" in path, path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def defined_names(body):
    """The functions, classes and variables of a module, with each class's own as `Class.name`."""
    for node in body:
        match node:
            case ast.ClassDef(name=name):
                yield from [name, *(f"{name}.{member}" for member in defined_names(node.body))]
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name
            case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
                yield name


def test_each_name_that_links_to_a_source_file_is_defined_there():
    link = r"\[`([\w.]+)`\]\(([^)]+\.py)\)"
    links = [
        (name, page.parent / file) for page in PAGES for name, file in re.findall(link, page.read_text())
    ]
    assert len(links) > 30
    for name, file in links:
        assert name in defined_names(ast.parse(file.read_text()).body), (name, file)


def test_the_table_of_packages_is_the_contract_of_layers():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    section = (ROOT / "docs/architecture.md").read_text().partition("## Packages")[2].partition("\n## ")[0]
    rows = [re.findall(r"`(\w+)`", cell) for cell in re.findall(r"(?m)^\| (`[^|]*)", section)]
    assert rows == [layer.split(" | ") for layer in contracts[0]["layers"]]
