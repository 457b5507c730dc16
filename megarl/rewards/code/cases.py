"""The program in a response, the test cases in a label, and whether an output is the expected one."""

import json
import math
import re
import textwrap
from dataclasses import dataclass
from typing import Any, NamedTuple

from megarl.errors import MegarlError
from megarl.rewards.final_answers import after_reasoning

_FENCED = re.compile(r"^[ \t]*```[ \t]*(\w*)[ \t]*\r?\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_FORMS = '{"inputs": [...], "outputs": [...]} or [{"input": ..., "output": ...}]'


class Case(NamedTuple):
    input: Any  # the text of stdin, or a function's arguments
    output: Any


@dataclass(frozen=True)
class Tests:
    cases: list[Case]
    function: str | None

    def matches(self, printed: str, case: Case) -> bool:
        if self.function is None:
            return _lines(printed) == _lines(case.output)
        try:
            value = json.loads(printed)
        except (ValueError, RecursionError):
            return False
        # The APPS data set wraps some results in a list.
        return _same(value, case.output) or _same([value], case.output)


def program_in(response: str) -> str:
    """The last block marked as Python, or else the last unmarked one, or else all of it."""
    response = after_reasoning(response)
    blocks = [(language.lower(), body) for language, body in _FENCED.findall(response)]
    python = [body for language, body in blocks if language in ("python", "python3", "py")]
    program = (python or [body for language, body in blocks if not language] or [response])[-1]
    return textwrap.dedent(program) if program.strip() else ""


def read_tests(label: Any) -> Tests:
    try:
        tests = json.loads(label) if isinstance(label, str) else label
        if isinstance(tests, list):
            pairs, function = [(case["input"], case["output"]) for case in tests], None
        else:
            if not isinstance(tests["inputs"], list) or not isinstance(tests["outputs"], list):
                raise TypeError
            pairs, function = list(zip(tests["inputs"], tests["outputs"], strict=True)), tests.get("fn_name")
        cases = [_call_case(*pair) if function else Case(*map(_text, pair)) for pair in pairs]
    except (ValueError, KeyError, TypeError):
        raise MegarlError(f"test cases must be {_FORMS}, one output to an input, not {label!r:.80}") from None
    if not cases:
        raise MegarlError("there are no test cases")
    return Tests(cases, function or None)


def _call_case(arguments: Any, result: Any) -> Case:
    if isinstance(arguments, str):  # one argument to a line, and the result, as JSON
        return Case([json.loads(line) for line in arguments.splitlines()], json.loads(result))
    return Case(list(arguments), result)


def _text(value: Any) -> str:
    if value is None or isinstance(value, dict):
        raise TypeError
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def _same(value: Any, expected: Any) -> bool:
    if isinstance(expected, float) and isinstance(value, float):
        return math.isclose(value, expected, rel_tol=1e-6, abs_tol=1e-9)
    if isinstance(expected, list) and isinstance(value, list):
        return len(value) == len(expected) and all(map(_same, value, expected))
    return bool(value == expected)
