import asyncio

import pytest

from megarl.config.data import RewardConfig
from megarl.errors import MegarlError
from megarl.prompts.files import Prompt
from megarl.rewards.function import RewardFunction

PROMPT = Prompt(7, "question", {"text": "question", "answer": "42", "weight": 3})


def score(tmp_path, source, timeout=60.0):
    (tmp_path / "math.py").write_text(source)  # a name that must not replace the standard library's
    config = RewardConfig(function=f"{tmp_path}/math.py:f", timeout=timeout)
    return asyncio.run(RewardFunction(config, "answer")(PROMPT, "42", True))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import math\ndef f(label, response): return math.floor(label == response)", 1),
        ("async def f(prompt, weight, absent=2): return len(prompt) * weight * absent", 48),
        ("def f(truncated, **rest): return truncated + len(rest)", 7),
    ],
)
def test_a_function_gets_the_arguments_that_it_names(tmp_path, source, expected):
    assert score(tmp_path, source) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f():\n  return 1 / 0", r"on prompt 7, raised ZeroDivisionError: .*math.py, line 2"),
        ("def f(): raise SystemExit(3)", "raised SystemExit"),
        ("def f(): pass", "returned None"),
        ("def f(): return float('nan')", "returned nan"),
        ("def f(): return '1'", "returned '1'"),
        ("def f(:", "SyntaxError"),
    ],
)
def test_a_failure_is_an_error_and_never_a_score(tmp_path, source, expected):
    with pytest.raises(MegarlError, match=expected):
        score(tmp_path, source)


def test_a_function_that_never_returns_is_an_error(tmp_path):
    with pytest.raises(MegarlError, match=r"ran past reward\.timeout"):
        score(tmp_path, "import asyncio\nasync def f(): await asyncio.Event().wait()", timeout=0.01)
