"""What the sampler asks of servers, and what it makes of the reward's failures."""

import asyncio
from collections import Counter

import pytest

from megarl.config.monitor import EvalConfig
from megarl.data.files import Prompt
from megarl.evaluation.metrics import summarise
from megarl.inference.balancer import ServerAffinity
from megarl.inference.client import Rejected
from megarl.job.preflight import check_job
from megarl.rewards.failures import Notices
from megarl.rewards.scores import Score
from megarl.sampling.policy import Policy
from megarl.sampling.rollouts import SingleTurn
from megarl.sampling.sampler import Sampler, Unscored
from megarl.sampling.tokenizer import load_tokenizer
from tests.support.runs import write_job

PROMPT = Prompt(0, "12=", {})


class Scripted:
    """Stands in for both the client and the scorer."""

    def __init__(self, rewards):
        self.rewards, self.requests, self.notices = iter(rewards), [], Notices()

    async def complete(self, generation, sampling, affinity):
        self.requests.append(generation.request(sampling)["sampling_params"])
        generation.tokens, generation.logprobs, generation.versions = [3], [0.0], [0]

    async def score(self, answer):
        reward = next(self.rewards)
        return Score(None, "error", "broke") if reward is None else Score(reward)


@pytest.fixture
def make(tmp_path, moe_model):
    def sampler(rewards, *overrides):
        job, scripted = check_job(str(write_job(tmp_path, moe_model)), overrides), Scripted(rewards)
        tokenizer = load_tokenizer(job.config, job.architecture, moe_model)
        rollout = SingleTurn(policy := Policy(job.config, job.architecture, tokenizer, scripted, scripted))
        return Sampler(policy, rollout, rollout), scripted.requests

    return sampler


def rewards_of(sampler):
    group = asyncio.run(sampler.finish(PROMPT, 0, sampler.begin(PROMPT, range(3)), ServerAffinity()))
    return [trajectory.reward for trajectory in group.trajectories]


def test_a_failure_is_left_out_of_its_group_unless_it_is_given_a_score(make):
    sampler, _ = make([1.0, None, 0.0, None, None, 1.0])
    assert rewards_of(sampler) == [1, 0]
    with pytest.raises(Unscored, match="broke"):
        rewards_of(sampler)
    assert sampler.counts == Counter(ok=3, error=3)
    assert rewards_of(make([1.0, None, None], "reward.failure_score=-1")[0]) == [1, -1, -1]


def test_a_prompt_that_the_template_refuses_is_rejected_and_ends_no_run(make):
    chat = Prompt(7, [{"role": "system", "content": "1"}, {"role": "user", "content": "2"}], {})
    with pytest.raises(Rejected, match=r"prompt 7 .* no chat template"):
        make([])[0].begin(chat, [0])


def test_an_evaluation_skips_and_counts_a_prompt_that_the_template_refuses(make):
    chat = Prompt(7, [{"role": "system", "content": "1"}, {"role": "user", "content": "2"}], {})
    sampler, _ = make([1.0])
    groups = asyncio.run(sampler.evaluate({0: PROMPT, 1: chat, 2: Prompt(8, "1" * 999, {})}))
    metrics = summarise({"held": groups}, EvalConfig()).metrics
    assert [metrics[f"eval/{key}"] for key in ("reward", "prompts", "rejected", "too_long")] == [1, 1, 1, 1]
    assert "the evaluation leaves out prompt 7" in sampler.take_notices()[0]


def test_evaluation_is_greedy_for_one_sample_and_has_its_own_seeds_for_more(make):
    sampler, requests = make([0.0] * 8, "rollout.temperature=0.7")
    asyncio.run(sampler.evaluate({0: PROMPT}))
    assert [(r["temperature"], r["max_new_tokens"]) for r in requests] == [(0, 6)]

    sampler, requests = make(
        [0.0] * 8, "rollout.temperature=0.7", "eval.samples=4", "eval.max_new_tokens=200"
    )
    groups = asyncio.run(sampler.evaluate({0: PROMPT, 1: Prompt(1, "1" * 60, {}), 2: PROMPT}))
    assert [len(group.responses) for group in groups] == [4, 0, 4]
    assert {(r["temperature"], r["max_new_tokens"]) for r in requests} == {(0.7, 200)}
    assert len({r["sampling_seed"] for r in requests}) == 8
    assert not sampler.counts
