"""Trying the reward on a few training rows, for `megarl plan`."""

import asyncio
from dataclasses import dataclass, replace

from megarl.config.data import RewardConfig
from megarl.data.dataset import PromptDataset
from megarl.data.files import Prompt
from megarl.data.tokenizer import Tokenizer
from megarl.rewards.function import choice_for
from megarl.rewards.scorer import Scorer
from megarl.rewards.scores import ERROR, OK, RewardInput, Score

_ROWS = 3
_WRONG = "I do not know."


@dataclass(frozen=True)
class RewardTrial:
    """What one row scores with its label as the response, and with a wrong one."""

    prompt_id: int | str
    response: str
    right: Score
    wrong: Score


def try_reward(config: RewardConfig, prompts: PromptDataset, tokenizer: Tokenizer) -> list[RewardTrial]:
    """Score rows from the start, middle and end. The label of `code` is no answer, so those are left out."""
    rows = dict.fromkeys(number * (len(prompts) - 1) // (_ROWS - 1) for number in range(_ROWS))
    choices = {row: choice_for(config, prompts[row].row) for row in rows}
    chosen = [prompts[row] for row, choice in choices.items() if choice and "code" not in choice]
    return asyncio.run(_try(config.model_copy(update={"processes": 1}), chosen, tokenizer)) if chosen else []


def trial_findings(trials: list[RewardTrial]) -> tuple[list[str], list[str]]:
    """The errors and the warnings that follow from the trials."""
    scores = [score for trial in trials for score in (trial.right, trial.wrong)]
    failures = [f"reward: {score.detail}" for score in scores if score.status != OK]
    if scores and all(score.status == ERROR for score in scores):
        return failures[:1], []
    if trials and not failures and not any((x.right.value or 0) > (x.wrong.value or 0) for x in trials):
        return [], ["reward: the label scores no more than a wrong answer. Does it need a format around it?"]
    return [], failures[:1]


async def _try(config: RewardConfig, prompts: list[Prompt], tokenizer: Tokenizer) -> list[RewardTrial]:
    scorer, trials = Scorer(config.model_copy(update={"max_failures_in_a_row": 2 * _ROWS + 1})), []
    try:
        await scorer.start()
        for prompt in prompts:
            label = prompt.label[0] if isinstance(prompt.label, list) and prompt.label else prompt.label
            boxes = "math" in choice_for(config, prompt.row) and "\\boxed" not in str(label)
            right = f"\\boxed{{{str(label).rpartition('####')[2].strip()}}}" if boxes else str(label)
            given = RewardInput(prompt.id, prompt.content, "", prompt.label, prompt.row)
            scores = [
                await scorer.score(replace(given, response=text, response_ids=tokenizer.ids(text)))
                for text in (right, _WRONG)
            ]
            trials.append(RewardTrial(prompt.id, right, *scores))
    finally:
        await scorer.close()
    return trials
