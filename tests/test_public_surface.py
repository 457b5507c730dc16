"""All that was released still stands. `released.json` was taken from the code of version 0.1.0."""

import ast
import json
import re
from pathlib import Path

import pytest

from tests.support.runs import ROOT
from tests.support.surface import broken_facts, documented_metrics, surface

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


@pytest.fixture(scope="module")
def current():
    return json.loads(json.dumps(surface()))


@pytest.mark.parametrize("part", RELEASED)
def test_nothing_released_is_gone_or_changed(current, part):
    assert list(broken_facts(RELEASED[part], current[part])) == []


def test_an_addition_passes_unless_it_is_required():
    released = {"f(a) default": "1", "f() requires": ["x"]}
    assert not list(broken_facts(released, {"f(a) default": "1", "f(b) default": "2", "f() requires": []}))
    assert len(list(broken_facts(released, {"f(a) default": "2", "f() requires": ["x", "y"]}))) == 2
    assert len(list(broken_facts(released, {}))) == 2


@pytest.fixture(scope="module")
def strings():
    """The source's string literals, without the console's and the report's, which only read metrics."""
    readers = (ROOT / "megarl/monitor/console.py", ROOT / "megarl/monitor/report")
    files = [path for path in ROOT.glob("megarl/**/*.py") if not any(map(path.is_relative_to, readers))]
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def test_every_documented_metric_is_spelt_in_the_source(strings):
    """A name is written whole, or built as in f"train/{name}", f"reward_{status}" and f"{phase}_seconds"."""
    for metric in documented_metrics():
        if "NAME" in metric:
            assert metric.partition("NAME")[0].partition("/")[2] in " ".join(strings), metric
            continue
        name = metric.partition("/")[2]
        stem = re.sub(r"^reward_|(?<=pass@)\d+$|_seconds$", "", name)
        assert {metric, name, stem} & strings, metric


def test_every_metric_that_the_source_spells_is_documented_once(strings):
    documented = documented_metrics()
    assert len(documented) == len(set(documented))
    spelt = {text for text in strings if re.fullmatch(r"(rollout|train|sync|perf|eval)/\w*[a-z]", text)}
    assert len(spelt) > 20 and spelt <= set(documented)


@pytest.mark.parametrize(
    "variable", ["MEGARL_SERVER_API_KEY", "MEGARL_SERVER_ADMIN_KEY", "MEGARL_KERNEL_CACHE"]
)
def test_the_environment_variables_keep_their_names(strings, variable):
    assert variable in strings
