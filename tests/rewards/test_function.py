import asyncio

import pytest

from megarl.config.data import DataConfig, RewardConfig
from megarl.data.files import PromptFile
from megarl.examples import write_rows
from megarl.rewards.checks import reward_problems
from megarl.rewards.function import call, call_async, load_function
from megarl.rewards.scores import RewardInput, Score

ROW = {"text": "question", "answer": 42, "weight": 3, "data_source": "sums"}
ANSWER = RewardInput(7, "question", "42", 42, ROW, True, [1, 2], [3])


def score(tmp_path, source):
    (tmp_path / "math.py").write_text(source)  # a name that must not replace the standard library's
    config = RewardConfig(function=f"{tmp_path}/math.py:f")
    function = load_function(config.function, config)
    return asyncio.run(call_async(function, ANSWER, 0.05)) if function.is_async else call(function, ANSWER)


SIGNATURES = {
    "ours": ("import math\ndef f(label: str, response): return math.floor(label == response)", 1),
    "async": ("async def f(prompt, weight, absent=2): return len(prompt) * weight * absent", 48),
    "every column": ("def f(truncated, **rest): return truncated + len(rest)", 8),
    "its own event loop": ("import asyncio\ndef f(): return asyncio.run(asyncio.sleep(0, 5))", 5),
    "verl": (
        "def f(data_source, solution_str, ground_truth, extra_info=None):\n"
        "  return {'score': len(data_source) + (solution_str == str(ground_truth)), 'acc': 0}",
        5,
    ),
    "AReaL": (
        "def f(prompt, completions, prompt_ids, completion_ids, answer, **kwargs):\n"
        "  return int(completions) + answer + sum(prompt_ids) * completion_ids[0]",
        93,
    ),
    "TRL": ("def f(completions, weight, **_): return [len(c) * w for c, w in zip(completions, weight)]", 6),
    "TRL, ids alone": ("def f(completion_ids, **kwargs): return [len(ids) for ids in completion_ids]", 1),
    "TRL, by kwargs": (
        "def f(prompts, **kw): return [len(prompts[0] + kw['completions'][0]) + kw['completion_ids'][0][0]]",
        13,
    ),
    "ids of one response": ("def f(completion_ids): return completion_ids[0]", 3),
    "slime": ("async def f(args, sample, **kwargs): return int(sample.response) + sample.label", 84),
}


@pytest.mark.parametrize("kind", SIGNATURES)
def test_a_function_gets_the_arguments_that_it_names(tmp_path, kind):
    source, expected = SIGNATURES[kind]
    assert score(tmp_path, source) == Score(expected, parts={"acc": 0} if kind == "verl" else {})


@pytest.mark.parametrize(
    ("source", "status", "detail"),
    [
        ("def f():\n  return 1 / 0", "error", "math.py, line 2"),
        ("def f(): raise SystemExit(3)", "error", "raised SystemExit"),
        ("def f(): pass", "error", "returned None"),
        ("def f(): return '1'", "error", "returned '1'"),
        ("def f(): return {'acc': 1}", "error", "returned {'acc': 1}"),
        ("def f(): return float('nan')", "nan", "returned nan"),
        ("def f(): return float('-inf')", "nan", "returned -inf"),
        ("import asyncio\nasync def f(): await asyncio.Event().wait()", "timeout", "ran past reward.timeout"),
    ],
)
def test_a_failure_is_a_status_and_never_a_score(tmp_path, source, status, detail):
    found = score(tmp_path, source)
    assert (found.value, found.status) == (None, status)
    assert detail in found.detail


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"function": "maths"}, "'maths' is not math, code, a URL"),
        ({"function": "http://"}, "not an HTTP address"),
        ({"function": "http://127.0.0.1:1", "token_variable": "UNSET"}, "UNSET, which is not set"),
        ({"function": "math"}, "line 2 has no 'label'"),
        ({"function": "textwrap:dedent"}, "takes `text`, but"),
        pytest.param(
            {"function": "code"}, "line 1: there are no test cases", marks=pytest.mark.needs("bubblewrap")
        ),
        ({"function": "os:getcwd", "by_source": {"b": "math"}}, "line 2: math takes a label"),
        ({"function": "os:getcwd", "by_source": {"c": "math"}}, "no row has any of these"),
        ({"function": "os:getcwd", "by_source": {"a": "math"}}, None),
    ],
)
def test_what_would_fail_is_found_before_the_run(tmp_path, settings, expected):
    rows = [{"prompt": "p", "label": "[]", "data_source": "a"}, {"prompt": "p", "data_source": "b"}]
    write_rows(tmp_path / "rows.jsonl", rows)
    problems = reward_problems(
        RewardConfig(**settings), [PromptFile(tmp_path / "rows.jsonl", DataConfig(train="-"))]
    )
    assert [expected in problem for problem in problems] == ([True] if expected else [])
