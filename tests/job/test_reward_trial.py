"""`megarl plan` calls the reward."""

import pytest

from megarl.cli.plan import show_plan
from megarl.job.plan import make_plan
from tests.support.runs import write_job


def plan_with(folder, model, body, *overrides):
    job = write_job(folder, model, reward={"function": f"{folder}/r.py:score"})
    (folder / "r.py").write_text(
        f"def score(response, label, extra_info=None, bonus=0):\n    return {body}\n"
    )
    return make_plan(str(job), overrides, calls_reward=True)


def test_it_shows_what_the_label_and_a_wrong_answer_get(tmp_path, moe_model, capsys):
    body = "{'score': (response == label) + bonus, 'size': len(response)}"
    plan, job = plan_with(tmp_path, moe_model, body, "reward.kwargs.bonus=0.5", "run.epochs=1.5")
    assert plan.errors + plan.warnings == []
    show_plan(plan, job)
    shown = capsys.readouterr().out
    assert "prompt 11: 1.5 (size 2) for '11', 0.5 (size 14) for a wrong answer" in shown
    assert "5 steps; an epoch has 3.0" in shown


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        ("{}['anwser']", "errors", "KeyError: 'anwser'"),
        ("{'acc': 1}", "errors", "acc"),
        ("0", "warnings", "scores no more than a wrong answer"),
    ],
)
def test_a_reward_that_cannot_teach_is_reported(tmp_path, moe_model, body, kind, message):
    [found] = getattr(plan_with(tmp_path, moe_model, body)[0], kind)
    assert message in found


def test_an_argument_that_no_function_takes_is_refused(tmp_path, moe_model):
    plan, _ = plan_with(tmp_path, moe_model, "1", "reward.kwargs.bonsu=1")
    assert plan.errors == ["reward.kwargs.bonsu is not an argument of any reward function"]
