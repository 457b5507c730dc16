"""Measures SFT against TRL's `SFTTrainer`, on the same batches: the losses, and the time of a step.

Times are wall-clock times, so run it on an idle machine. docs/performance.md has the method.
"""

import json
import os
import random
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
import typer
from datasets import Dataset
from timed_run import train
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from megarl.examples import write_rows

_LR = 2e-5
_WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "red", "old", "house", "river", "and"]


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rows: int = 16,
    steps: int = 10,
    threads: int = len(os.sched_getaffinity(0)),
) -> None:
    """Train on questions and answers of 10 to 100 words each, `rows` of them in a step."""
    with tempfile.TemporaryDirectory() as folder:
        ours, samples = train(_write_job(Path(folder), model, rows, steps, threads), [])
        torch.set_num_threads(threads)
        theirs = _train_trl(model, samples, rows, folder)
    gaps = [abs(mine["train/loss"] - loss) for mine, (loss, _) in zip(ours, theirs, strict=True)]
    print("losses:", " ".join(f"{step['train/loss']:.4f}" for step in ours))
    print(f"they differ from TRL's by at most {max(gaps):.1e}")
    mine, peer = median(step["wall"] for step in ours[1:]), median(seconds for _, seconds in theirs[1:])
    print(f"{threads} threads: a step takes {mine:.2f} s, and {peer:.2f} s in TRL: {mine / peer:.2f}")


def _write_job(folder: Path, model: str, rows: int, steps: int, threads: int) -> str:
    rng = random.Random(0)

    def text() -> str:
        return " ".join(rng.choices(_WORDS, k=rng.randint(10, 100)))

    write_rows(folder / "train.jsonl", ({"prompt": text(), "label": text()} for _ in range(rows * steps)))
    job = {
        "run": {"dir": "unused", "device": "cpu", "steps": steps},
        "model": {"path": model},
        "data": {"train": str(folder / "train.jsonl")},
        "algorithm": {"loss": "sft"},
        "rollout": {"prompts_per_step": rows},
        "optimizer": {"lr": _LR, "weight_decay": 0.0, "betas": [0.9, 0.999], "clip_grad": 1.0},
        "cluster": {"threads": threads},
        "monitor": {"dump_samples": True},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return str(folder / "job.yaml")


def _train_trl(model: str, samples: list[Any], rows: int, scratch: str) -> list[tuple[float, float]]:
    """Each step's loss and seconds, in float32 with no recomputation, which is its fastest on a CPU."""
    logged = [(0.0, time.perf_counter())]

    class Recorder(TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "grad_norm" in logs:
                logged.append((logs["loss"], time.perf_counter()))

    settings = SFTConfig(
        output_dir=scratch,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        num_train_epochs=1,
        per_device_train_batch_size=rows,
        train_sampling_strategy="sequential",
        completion_only_loss=True,
        learning_rate=_LR,
        lr_scheduler_type="constant",
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    SFTTrainer(
        model=AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        processing_class=AutoTokenizer.from_pretrained(model),
        args=settings,
        train_dataset=Dataset.from_list(
            [{"input_ids": each["tokens"], "completion_mask": each["loss_mask"]} for each in samples]
        ),
        callbacks=[Recorder()],
    ).train()
    return [(loss, now - before) for (_, before), (loss, now) in pairwise(logged)]


if __name__ == "__main__":
    typer.run(main)
