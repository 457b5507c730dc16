"""Whole runs with agents."""

import itertools
import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.end_to_end import oracle
from tests.support.runs import MEGARL, Command, read_lines, read_samples, train, write_job

pytestmark = pytest.mark.engines

SMALL = "run.steps=1 rollout.prompts_per_step=2 rollout.group_size=2 agent.sandbox.creates_per_second=5"


def test_three_turn_episodes_in_each_api_train_on_exactly_what_was_sampled(tmp_path, chat_model):
    adam = {"lr": 0.5, "eps": 1.0}
    job = write_job(
        tmp_path,
        chat_model,
        agent={"function": f"{Path(__file__).with_name('three_turns.py')}:run"},
        reward={"function": None},
        rollout={"max_new_tokens": 12, "temperature": 0.7, "prompts_per_step": 6},
        optimizer=adam,
    )
    metrics, steps = train(job), read_samples(tmp_path / "run")
    assert max(line["train/logprob_gap_max"] for line in metrics) < 1e-4
    assert {(line["rollout/staleness_max"], line["train/route_mismatch"]) for line in metrics} == {(0, 0)}

    tokenizer, split_otherwise = AutoTokenizer.from_pretrained(chat_model), set()
    for sample in itertools.chain(*steps):
        runs = itertools.groupby(
            zip(sample["loss_mask"], sample["tokens"], strict=True), lambda pair: pair[0]
        )
        turns = [[token for _, token in run] for trained, run in runs if trained]
        assert len(turns) == 3
        for turn in turns[:2]:
            text = tokenizer.decode(turn)
            again = tokenizer.encode(text, add_special_tokens=False)
            if again != turn and tokenizer.decode(again) == text and max(turn) < len(tokenizer):
                split_otherwise.add(sample["prompt_id"] % 6)
    assert split_otherwise == set(range(6))  # in each API, streamed and not

    expected, _ = oracle.train(chat_model, steps, temperature=0.7, entropy_coef=0, clip_grad=1.0, **adam)
    moved = oracle.difference(expected, oracle.load(chat_model))
    assert oracle.difference(expected, oracle.load(tmp_path / "run/hf")) < 1e-4 * moved


@pytest.mark.needs("bubblewrap")
def test_the_shipped_program_trains_in_the_sandbox(tmp_path):
    arguments = [MEGARL, "train", "agent-sandbox", "data.eval=null", "cluster.threads=1", *SMALL.split()]
    with Command(arguments, tmp_path / "console.txt", TMPDIR=str(tmp_path)) as command:
        command.succeed()
    [step] = read_lines(tmp_path / "runs/agent-sandbox/metrics.jsonl")
    assert step["train/logprob_gap_max"] < 1e-4
    assert step["rollout/response_tokens"] > 0
    assert step["rollout/reward_infrastructure"] == 0
    assert command.listening == {"127.0.0.1"}
    assert not list(tmp_path.glob("megarl-*/work"))


@pytest.mark.slow
@pytest.mark.needs("bubblewrap")
def test_the_shipped_agent_learns_and_does_as_well_as_a_program_in_the_sandbox(tmp_path):
    with Command([MEGARL, "train", "agent", "cluster.threads=1"], tmp_path / "console.txt") as command:
        command.succeed()
    run = tmp_path / "runs/agent"
    rewards = [line["eval/reward"] for line in read_lines(run / "metrics.jsonl") if "eval/reward" in line]
    assert rewards[0] < 0.4
    assert rewards[-1] >= 0.8
    assert command.listening == {"127.0.0.1"}

    rows = [
        {"prompt": name, "drawers": dict(zip("abc", "201", strict=True)), "label": "201"[n]}
        for n, name in enumerate("abc")
    ]
    (few := tmp_path / "few.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = [MEGARL, "train", "agent-sandbox", f"model.path={run}/hf", f"data.eval={few}", *SMALL.split()]
    with Command(arguments, tmp_path / "console.txt", TMPDIR=str(tmp_path)) as command:
        command.succeed()
    before, step = read_lines(tmp_path / "runs/agent-sandbox/metrics.jsonl")
    assert before["eval/reward"] >= 0.75
    assert step["train/logprob_gap_max"] < 1e-4
    for line in read_lines(min((tmp_path / "runs/agent-sandbox/eval").glob("*.jsonl"))):
        assert [message["role"] for message in line["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert not list(tmp_path.glob("megarl-*/work"))
