"""Samples as people read them: short examples, and the full dump."""

import json
from dataclasses import dataclass
from pathlib import Path

from megarl.records import Group

_SHOWN_CHARACTERS = 240


@dataclass(frozen=True)
class Example:
    prompt: str
    response: str
    reward: float
    truncated: bool


def example_of(group: Group) -> Example:
    """Its first trajectory. Only the ends of long texts are kept, where the question and the answer are."""
    first = group.trajectories[0]
    return Example(_end(group.prompt_text), _end(first.text), first.reward, first.truncated)


def write_dump(path: Path, groups: list[Group]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        for group in groups:
            for t in group.trajectories:
                line = {
                    "prompt_id": group.prompt_id,
                    "epoch": group.epoch,
                    "tokens": t.tokens.tolist(),
                    "loss_mask": t.loss_mask.astype(int).tolist(),
                    "logprobs": t.logprobs.tolist(),
                    "versions": t.versions.tolist(),
                    "routes": None if t.routes is None else t.routes.tolist(),
                    "reward": t.reward,
                    "advantage": t.advantage,
                    "text": t.text,
                }
                file.write(json.dumps(line) + "\n")


def _end(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else "..." + text[-_SHOWN_CHARACTERS:]
