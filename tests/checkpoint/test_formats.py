"""What a release has stored opens in every later one. Never remake a fixture: add one for a new format."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.end_to_end import oracle
from tests.support.runs import megarl_train, read_lines, read_samples
from tests.weights.files import assert_same, tensors_in


@pytest.mark.engines
def test_a_run_of_format_1_resumes(tmp_path):
    """Its last checkpoint is of step 2 of 4, with groups buffered and generations unfinished."""
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path, dirs_exist_ok=True)
    with megarl_train(tmp_path / "job.yaml") as command:
        command.succeed()
    metrics, samples = read_lines(tmp_path / "run/metrics.jsonl"), read_samples(tmp_path / "run")
    assert [line["step"] for line in metrics] == [1, 2, 3, 4]
    assert (
        min(min(v for v, m in zip(s["versions"], s["loss_mask"], strict=True) if m) for s in samples[2]) < 2
    )
    assert len({(s["epoch"], s["prompt_id"]) for step in samples for s in step}) == 4 * 2
    # Weights, Adam's state and the schedule all came back, if the four steps add up to one training run.
    expected, _ = oracle.train(
        tmp_path / "model", samples, temperature=1.0, entropy_coef=0.0, clip_grad=1.0, lr=0.01, eps=1e-3
    )
    assert oracle.difference(expected, oracle.load(tmp_path / "run/hf")) < 1e-5


@pytest.mark.engines
@pytest.mark.slow
def test_a_checkpoint_of_format_2_resumes(tmp_path):
    """It has LoRA's factors of step 2, and buffered groups with their kept sets. Nothing learns after it."""
    shutil.copytree(Path(__file__).with_name("format-2"), tmp_path, dirs_exist_ok=True)
    shutil.copytree(Path(__file__).with_name("format-1") / "model", tmp_path / "model")
    shutil.copy(Path(__file__).with_name("format-1") / "train.jsonl", tmp_path)
    with megarl_train(tmp_path / "job.yaml", "optimizer.lr=0") as command:
        command.succeed()
    assert [line["step"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == [1, 2, 3, 4]
    saved = [s for s in read_lines(tmp_path / "run/samples/step_000003.jsonl") if min(s["versions"][2:]) < 2]
    assert saved and all(s["tokens"][-1] in s["values"]["kept"][-1] for s in saved)
    assert_same(tensors_in(tmp_path / "run/hf"), load_file(tmp_path / "merged-at-step-2.safetensors"))
