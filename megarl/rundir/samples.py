"""What a run records of its samples: short examples and expert load for the report, and the full dump."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from megarl.records import Group
from megarl.storage.atomic import atomic_file

_KEPT_CHARACTERS = 4000


@dataclass(frozen=True)
class Example:
    """One prompt and response, shortened for the console and the report."""

    prompt: str
    response: str
    reward: float
    truncated: bool


@dataclass(frozen=True)
class Snapshot:
    """A closer look at one step, for the report."""

    examples: list[Example]
    expert_load: list[list[int]] | None  # [MoE layers][experts], tokens routed to each


def is_shown(step: int) -> bool:
    """Whether this step's examples are shown on the console, and kept in a `Snapshot`."""
    return step == 1 or step % 10 == 0


def expert_load(groups: list[Group], experts: int) -> list[list[int]] | None:
    """How many tokens the servers routed to each expert, as [MoE layers][experts]. None without routes."""
    routes = [t.routes for group in groups for t in group.trajectories if t.routes is not None]
    if not routes:
        return None
    load = np.zeros((routes[0].shape[1], experts), np.int64)
    for chosen in routes:  # [tokens, MoE layers, top-k]
        for layer, counts in enumerate(load):
            counts += np.bincount(chosen[:, layer].ravel(), minlength=experts)
    return list(load.tolist())


def example_of(group: Group) -> Example:
    """The group's first trajectory, as an example."""
    first = group.trajectories[0]
    return Example(excerpt(group.prompt_text), excerpt(first.text), first.reward, first.truncated)


def write_dump(path: Path, groups: list[Group], labels: Sequence[Any], *, routes: bool = True) -> None:
    """Write each trajectory, with all its per-token values, as a line of JSON. NaN becomes null."""
    path.parent.mkdir(exist_ok=True)
    with atomic_file(path) as file:
        for group, label in zip(groups, labels, strict=True):
            for t in group.trajectories:
                line = {
                    "prompt_id": group.prompt_id,
                    "epoch": group.epoch,
                    "prompt": group.prompt_text,
                    "text": t.text,
                    "label": label,
                    "reward": t.reward,
                    "scores": t.scores,
                    "advantage": t.advantage,
                    "truncated": t.truncated,
                    "branch": t.branch,
                    "tokens": t.tokens.tolist(),
                    "loss_mask": t.loss_mask.astype(int).tolist(),
                    "logprobs": t.logprobs.tolist(),
                    "versions": t.versions.tolist(),
                    "values": {name: column.tolist() for name, column in t.values.items()},
                    "routes": t.routes.tolist() if routes and t.routes is not None else None,
                }
                file.write(msgspec.json.encode(line, enc_hook=str) + b"\n")


def excerpt(text: str, characters: int = _KEPT_CHARACTERS) -> str:
    """The end of a long text, which is where the question or the answer is."""
    return text if len(text) <= characters else "..." + text[-characters:]
