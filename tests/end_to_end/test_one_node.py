"""Whole runs with colocation, and with LoRA."""

import pytest
import torch
from peft import PeftModel

from megarl.errors import ConfigError
from megarl.job.preflight import check_job
from tests.end_to_end import oracle
from tests.end_to_end.test_parity import assert_parity
from tests.end_to_end.test_parity import job as job
from tests.end_to_end.test_recovery import FAULTS, ROWS, assert_nothing_lost, steps_done, trained
from tests.support.runs import SEARCH_PATH, megarl_train, read_lines, train, write_job

pytestmark = pytest.mark.engines


def test_a_colocated_run_gives_transformers_update_with_other_layouts_on_each_side(job, moe_model):
    """On a CPU, all that a release would free is overwritten with NaN."""
    lines = train(job, "cluster.colocate=true", "parallel.ep=2", "rollout.servers.tp=2")
    assert_parity(job, moe_model)
    assert all(line["perf/turn_seconds"] > 0 for line in lines)


@pytest.mark.slow
def test_a_colocated_run_that_is_killed_in_each_phase_equals_one_that_is_not_colocated(tmp_path, moe_model):
    settings = {
        "run": {"steps": 14},
        "checkpoint": {"every": {"steps": 2}},
        "rollout": {"max_new_tokens": 30},
    }
    plain, job = (write_job(tmp_path / name, moe_model, rows=ROWS, **settings) for name in "ab")
    train(plain)
    run, trap = tmp_path / "b/run", tmp_path / "trap"
    traps = {"PYTHONPATH": f"{FAULTS.with_name('traps')}:{SEARCH_PATH}", "MEGARL_TEST_TRAP": str(trap)}
    for count, phase in enumerate(("generating", "training", "syncing"), start=1):
        with megarl_train(job, "cluster.colocate=true", **traps) as command:
            command.until(lambda count=count: steps_done(run) > 3 * count, every=0.005)
            trap.write_text(f"kill learner-{phase}")
            assert command.wait() == 1, command.output
        assert "was killed by SIGKILL" in command.output
    train(job, "cluster.colocate=true")
    assert trained(run) == trained(tmp_path / "a/run")
    assert oracle.difference(oracle.load(run / "hf"), oracle.load(tmp_path / "a/run/hf")) < 1e-5


@pytest.mark.slow
def test_colocated_servers_that_die_are_replaced_and_a_stop_saves(tmp_path, moe_model):
    rollout = {"max_new_tokens": 60, "servers": {"count": 2}}
    job = write_job(tmp_path, moe_model, rows=ROWS, run={"steps": 10_000}, rollout=rollout)
    run, trap = tmp_path / "run", tmp_path / "trap"
    traps = {"PYTHONPATH": f"{FAULTS.with_name('traps')}:{SEARCH_PATH}", "MEGARL_TEST_TRAP": str(trap)}
    with megarl_train(job, "cluster.colocate=true", "sync.pause=in_place", **traps) as command:
        for count, fault in enumerate(("kill generating", "kill syncing"), start=1):
            command.until(lambda start=steps_done(run): steps_done(run) > start + 2)  # noqa: B008
            trap.write_text(fault)
            command.until(lambda count=count: command.output.count("warning: restarting") == count)
        command.until(lambda start=steps_done(run): steps_done(run) > start + 2)  # noqa: B008
        (run / "STOP").touch()
        command.succeed()
    assert_nothing_lost(run, steps=steps_done(run), bound=0)
    assert max(line["train/logprob_gap_max"] for line in read_lines(run / "metrics.jsonl")) < 1e-4
    assert (run / f"checkpoints/step_{steps_done(run):06d}").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.max_staleness=1", "max_staleness: 1"),
        ("sync.delta=true", "sync.delta"),
        ("sync.link=nccl", "NCCL"),
    ],
)
def test_what_colocation_rules_out_is_refused(job, override, message):
    with pytest.raises(ConfigError, match=f"cluster.colocate cannot be combined with .*{message}"):
        check_job(str(job), ["cluster.colocate=true", override], inputs=False)


def test_lora_sends_only_its_targets_and_peft_loads_what_hf_has(job, moe_model):
    lora = "lora={rank: 4, alpha: 8, targets: [v_proj, down_proj]}"
    lines = train(job, lora, "optimizer.lr=2.0", "run.steps=3", "algorithm.kl_coef=0.1")
    model, run = oracle.load(moe_model), job.parent / "run"
    adapted = sum(x.nbytes for name, x in model.named_parameters() if "v_proj" in name or "down_proj" in name)
    assert [line["sync/bytes"] for line in lines] == [adapted + 24] * 3  # one message, with its header
    assert max(line["train/logprob_gap_max"] for line in lines) < 1e-4
    assert lines[0]["train/reference_kl"] == 0 < lines[2]["train/reference_kl"]
    tokens = torch.arange(2, 40)[None]
    base, merged = model(tokens).logits, oracle.load(run / "hf")(tokens).logits
    assert (merged - base).abs().max() > 0.01
    torch.testing.assert_close(PeftModel.from_pretrained(model, run / "adapter")(tokens).logits, merged)


@pytest.mark.slow
def test_in_bfloat16_the_gap_does_not_grow_as_lora_trains(tmp_path, moe_model):
    """The updates are so small that merging rounds much of them away, on both sides alike."""
    sections = {"lora": {"rank": 4}, "run": {"steps": 30}}
    lines = train(write_job(tmp_path, moe_model, **sections), "model.dtype=bfloat16")
    gaps = [line["train/logprob_gap_mean"] for line in lines]
    print(f"mean gap {sum(gaps[:10]) / 10:.2e} at first, {sum(gaps[-10:]) / 10:.2e} at last")
    assert sum(gaps[-10:]) < 1.3 * sum(gaps[:10])
