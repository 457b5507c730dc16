"""Each family against a real SGLang server. A small gap proves its load, its sync and its layers at once."""

import pytest

from tests.support.models import FAMILIES, MOE_FAMILIES
from tests.support.runs import train, write_job

pytestmark = [pytest.mark.engines, pytest.mark.slow]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_learner_and_the_server_agree_for_three_steps(model, tmp_path, family):
    lines = train(write_job(tmp_path, model(family), run={"steps": 3}, rollout={"temperature": 0.7}))
    steps = [line for line in lines if line["step"]]
    print(family, "gap", max(line["train/logprob_gap_max"] for line in steps))
    assert len(steps) == 3
    for line in steps:
        assert line["train/logprob_gap_max"] < 1e-4
        assert line["train/grad_norm"] > 0.01  # so each step has weights to send
        assert ("train/route_mismatch" in line) == (family in MOE_FAMILIES)
        assert line.get("train/route_mismatch", 0) < 0.01
