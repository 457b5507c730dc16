"""What a checkpoint says about itself, and whether a run may go on from it."""

import hashlib
import json
import operator
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from megarl.checkpoint.agent_digest import agent_digest
from megarl.config.schema import Config
from megarl.data.dataset import training_prompts
from megarl.errors import MegarlError
from megarl.rundir.naming import check_format

FORMAT = 2  # 2 adds LoRA's factors, and per-token values in the samples
RUN_STATE = "run"  # the subfolder for all but the learner's state
_FILE = "checkpoint.json"
_SAMPLED_BYTES = 1 << 16  # of each weight file, for the model's digest

# A resume keeps the checkpoint's samples only if none of these settings has changed.
_SAMPLING_KEYS = (
    *("rollout.prompts_per_step", "rollout.group_size", "rollout.max_staleness", "rollout.replay_routes"),
    *("rollout.max_new_tokens", "rollout.temperature", "learner.max_tokens_per_microbatch"),
    *("rollout.top_p", "rollout.top_k", "rollout.stop", "rollout.function", "sft"),
    *("data.label_key", "data.system_prompt", "data.prompt_template", "data.chat_template_args"),
    *("data.apply_chat_template", "data.tools_key"),
    *("reward.function", "reward.by_source", "reward.failure_score", "reward.kwargs", "agent.penalty"),
    *("agent.function", "agent.sandbox.command", "agent.sandbox.judge"),
)
_AGENT_CODE = "the agent's code or reward"
# Why a run cannot go on after a change to each key of its identity.
_MEANINGS = {
    "data.train": "the training prompts have changed, so the record of which were trained no longer fits",
    "data.prompt_key": "another column of the data is now the prompt",
    "model.path": "the model's config.json or weights have changed",
    "run.seed": "another seed puts the prompts in another order",
}


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's `run/checkpoint.json`. Its field names are part of the checkpoint format."""

    step: int
    identity: dict[str, Any]  # what must not change in a run's life, by config key
    sampling: dict[str, Any]  # the settings that the saved samples were generated under, by config key
    timers: dict[str, dict[str, float]] = field(default_factory=dict)
    format: int = FORMAT

    @classmethod
    def fresh(cls, config: Config, model: Path) -> "Manifest":
        """Describe a run with this config and model, at step 0."""
        prompts = training_prompts(config.data)
        identity = {
            "data.train": f"{len(prompts)} rows, digest {prompts.fingerprint}",
            "data.prompt_key": config.data.prompt_key,
            "model.path": f"digest {_model_digest(model)}",
            "run.seed": config.run.seed,
        }
        sampling = {key: operator.attrgetter(key)(config) for key in _SAMPLING_KEYS}
        sampling["teacher"] = [[each.path, bool(each.urls)] for each in config.teacher.pools.values()]
        if config.agent.enabled:
            sampling[_AGENT_CODE] = agent_digest(config.agent, config.reward)
        return cls(0, identity, sampling)

    @classmethod
    def read(cls, checkpoint: Path) -> "Manifest":
        path = checkpoint / RUN_STATE / _FILE
        try:
            values = json.loads(path.read_text())
            check_format(checkpoint, values["format"], FORMAT)
            return cls(**values)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise MegarlError(
                f"{path} is missing or damaged ({error}). "
                f"Move {checkpoint.name} away to resume from the one before."
            ) from error

    def write(self, checkpoint: Path) -> None:
        (checkpoint / RUN_STATE / _FILE).write_text(json.dumps(asdict(self), indent=2) + "\n")

    def sampling_changes(self, saved: "Manifest") -> list[str]:
        """The settings that differ from those under which the samples of `saved` were generated.

        A setting that `saved` does not know is no change, but an agent's code that it does not know is one.
        """
        before = {_AGENT_CODE: None} | saved.sampling
        return [key for key, value in before.items() if self.sampling.get(key) != value]

    def check_continues(self, saved: "Manifest", checkpoint: Path) -> None:
        """Raise, naming each change, unless this run has the identity of the one that wrote `saved`."""
        changes = [
            f"{key}: {_MEANINGS[key]} (was {before}; is {self.identity[key]})"
            for key, before in saved.identity.items()
            if self.identity[key] != before
        ]
        if changes:
            advice = f"Undo that, or begin a new run.dir with model.path={checkpoint}"
            raise MegarlError("\n  - ".join([f"cannot resume from {checkpoint}:", *changes]) + f"\n{advice}")


def _model_digest(model: Path) -> str:
    """Hash config.json and each weight file's size and last bytes. Reading all weights would be slow."""
    config = json.loads((model / "config.json").read_bytes())
    digest = hashlib.blake2b(json.dumps(config, sort_keys=True).encode(), digest_size=16)
    for path in sorted([*model.glob("*.safetensors"), *model.glob("*.distcp")]):
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _SAMPLED_BYTES))
            digest.update(size.to_bytes(8) + file.read())
    return digest.hexdigest()
