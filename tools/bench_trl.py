"""TRL's side of `bench_train.py`: the same job with `GRPOTrainer`. It writes each step's figures."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import typer
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from megarl.config.plugins import import_object
from megarl.config.schema import Config
from megarl.job.preflight import check_job


class Timed(GRPOTrainer):
    generate_seconds = 0.0

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        generated = super()._generate(*args, **kwargs)
        self.generate_seconds = time.perf_counter() - start
        return generated


class Recorder(TrainerCallback):
    def __init__(self, trainer: Timed) -> None:
        self.steps: list[dict[str, float]] = []
        self._trainer, self._last, self._tokens = trainer, time.perf_counter(), 0.0

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "grad_norm" in logs:
            now, tokens = time.perf_counter(), logs["num_tokens"]
            seconds = {"step": now - self._last, "generate": self._trainer.generate_seconds}
            self.steps.append(seconds | {"tokens": tokens - self._tokens, "grad_norm": logs["grad_norm"]})
            self._last, self._tokens = now, tokens


def main(out: Path, recipe: str, overrides: list[str]) -> None:
    config = check_job(recipe, overrides).config
    tokenizer = AutoTokenizer.from_pretrained(config.model.path)
    score = import_object(str(config.reward.function))

    def reward(completions: list[str], **_: Any) -> list[float]:
        return [score(text) for text in completions]

    rows = Path(str(config.data.train)).read_text().splitlines()
    with tempfile.TemporaryDirectory() as scratch:
        trainer = Timed(
            model=AutoModelForCausalLM.from_pretrained(config.model.path, dtype=torch.float32),
            processing_class=tokenizer,
            reward_funcs=reward,
            args=_settings(config, scratch),
            train_dataset=Dataset.from_list(list(map(json.loads, rows))),
        )
        trainer.add_callback(recorder := Recorder(trainer))
        trainer.train()
    out.write_text(json.dumps(recorder.steps))


def _settings(config: Config, scratch: str) -> Any:
    """Its fastest on a CPU: float32, with no recomputation, no padding beyond need and no reference model."""
    rollout = config.rollout
    return GRPOConfig(
        output_dir=scratch,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        beta=0.0,
        seed=config.run.seed,
        max_steps=config.run.steps,
        per_device_train_batch_size=rollout.group_size,
        gradient_accumulation_steps=rollout.prompts_per_step,  # it generates for all of them at once
        num_generations=rollout.group_size,
        max_completion_length=rollout.max_new_tokens,
        temperature=rollout.temperature,
        learning_rate=config.optimizer.lr,
        lr_scheduler_type="constant",
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )


if __name__ == "__main__":
    typer.run(main)
