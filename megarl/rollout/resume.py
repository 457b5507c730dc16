"""The rollout side's files in a checkpoint: the schedule, and each open prompt's samples.

Those are a finished group, or the partial rollouts that will become one. The field names of `Group`,
`Trajectory` and `Generation` are stored, and so belong to the checkpoint format.
"""

import shutil
from pathlib import Path
from typing import Any

from megarl import per_token
from megarl.inference.generation import Generation
from megarl.records import Draw, Group, Trajectory
from megarl.storage.tree import read_tree, write_tree

type Samples = Group | list[Generation]

_SCHEDULE = "schedule.safetensors"
DRAFTS = "writing"  # the subfolder that holds the samples until all of them are written


def abandon_drafts(folder: Path) -> None:
    """Remove the samples of a save that failed. A worker that is still at it then has nowhere to write."""
    if (folder / DRAFTS).exists():
        shutil.rmtree((folder / DRAFTS).rename(folder / "abandoned"), ignore_errors=True)


def write_schedule(folder: Path, state: dict[str, Any], *, saved: list[Draw]) -> None:
    """Write the schedule's state. `saved` are the draws whose samples are beside it."""
    write_tree(folder / _SCHEDULE, {"schedule": state, "saved": saved})


def read_schedule(folder: Path) -> tuple[dict[str, Any], set[Draw]]:
    """The schedule's state, and the draws whose samples were saved."""
    tree = read_tree(folder / _SCHEDULE)
    return tree["schedule"], {Draw(*draw) for draw in tree["saved"]}


def samples_file(folder: Path, draw: Draw) -> Path:
    return folder / f"samples_{draw.epoch}_{draw.position}.safetensors"


def write_samples(path: Path, samples: Samples) -> None:
    if isinstance(samples, Group):
        write_tree(
            path, {"group": vars(samples) | {"trajectories": list(map(_stored, samples.trajectories))}}
        )
    else:
        write_tree(path, {"generations": list(map(_stored, samples))})


def read_samples(path: Path) -> Samples:
    tree = read_tree(path)
    if group := tree.get("group"):
        return Group(
            **group | {"trajectories": [Trajectory(**_restored(each)) for each in group["trajectories"]]}
        )
    return [Generation(**_restored(fields)) for fields in tree["generations"]]


def _stored(sample: Trajectory | Generation) -> dict[str, Any]:
    return vars(sample) | {"values": per_token.stored(sample.values)}


def _restored(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"values": per_token.restored(fields.get("values", {}))}  # format 1 has none


def unscored(group: Group) -> list[Generation]:
    """The finished generations behind a group of single responses, so that it can be scored again."""
    return [
        Generation(
            prompt=t.tokens[~t.loss_mask].tolist(),
            seed=0,  # nothing more is sampled
            tokens=t.tokens[t.loss_mask].tolist(),
            logprobs=t.logprobs[t.loss_mask].tolist(),
            versions=t.versions[t.loss_mask].tolist(),
            routes=[] if t.routes is None else [t.routes],
            stopped=not t.truncated,
            values={
                name: each[t.loss_mask]
                for name, each in t.values.items()
                if name != per_token.TEACHER_LOGPROB
            },
        )
        for t in group.trajectories
    ]
