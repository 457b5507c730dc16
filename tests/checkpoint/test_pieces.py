import json
import shutil
from types import SimpleNamespace

import pytest

from megarl.checkpoint.manager import CheckpointManager, ResumePoint
from megarl.checkpoint.manifest import RUN_STATE, Manifest
from megarl.checkpoint.timers import Timer
from megarl.config.schema import CheckpointConfig
from megarl.config.section import Every
from megarl.errors import MegarlError
from megarl.job.preflight import check_job
from megarl.rundir.checkpoints import CheckpointStore
from tests.support.models import make_model
from tests.support.runs import write_job


def test_a_timer_counts_running_time_only():
    now = [1000.0]
    timer = Timer(Every(seconds=100.0), lambda: now[0])
    now[0] += 60
    state, now[0] = timer.state(), 5.0
    timer = Timer(Every(seconds=100.0), lambda: now[0])
    timer.restore(state)
    due = []
    for step, wait in enumerate([39, 1, 99, 1]):
        now[0] += wait
        due.append(timer.due(step, 0))
    assert due == [False, True, False, True]


def test_a_resumed_timer_follows_the_present_config():
    timer = Timer(Every(steps=3, epochs=2))
    timer.restore(Timer(Every(steps=50)).state() | {"epochs": 2})
    epochs = {5: 2, 6: 3, 7: 3, 8: 5, 9: 5, 10: 5}
    assert [step for step, done in epochs.items() if timer.due(step, done)] == [6, 8, 9]


def test_retention_counts_only_complete_checkpoints(tmp_path):
    store = CheckpointStore(tmp_path, keep=1)
    first = store.commit(store.stage(999_999))
    (store.stage(1_000_000) / "half").touch()
    assert store.complete() == [first]
    second = store.commit(store.stage(1_000_000))
    assert list(tmp_path.iterdir()) == [second]
    assert not list(second.iterdir())


@pytest.fixture
def saved(tmp_path, moe_model):
    """Gives (the checkpoint, a function that looks for where a run with those overrides begins)."""
    job, store = write_job(tmp_path, moe_model), CheckpointStore(tmp_path / "checkpoints", keep=2)
    staged = store.stage(3)
    (staged / RUN_STATE).mkdir()
    Manifest.fresh(check_job(str(job), []).config, moe_model).write(staged)

    def find(*overrides, model=moe_model):
        return ResumePoint.find(check_job(str(job), overrides).config, model, store)

    return store.commit(staged), find


def test_moved_files_and_other_settings_are_no_obstacle(saved, tmp_path, moe_model):
    checkpoint, find = saved
    data, model = (
        shutil.copy(tmp_path / "train.jsonl", tmp_path / "b"),
        shutil.copytree(moe_model, tmp_path / "m"),
    )
    assert find(f"data.train={data}", "parallel.tp=2", "optimizer.lr=1", model=model).checkpoint == checkpoint


def test_changed_data_weights_and_seed_are_each_explained(saved, tmp_path):
    (tmp_path / "train.jsonl").write_text('{"prompt": "1=", "label": "1"}')
    model = make_model("qwen3_moe", tmp_path / "other", seed=1, num_hidden_layers=2)
    with pytest.raises(
        MegarlError, match=r"(?s)data.train: .*was 12 rows.*is 1 rows.*model.path: .*run.seed: "
    ):
        saved[1]("run.seed=1", model=model)


@pytest.mark.parametrize(
    ("text", "expected"), [("{", "damaged"), (json.dumps({"format": 99}), "a later megarl")]
)
def test_an_unreadable_checkpoint_is_never_taken_for_a_fresh_run(saved, text, expected):
    checkpoint, find = saved
    (checkpoint / RUN_STATE / "checkpoint.json").write_text(text)
    with pytest.raises(MegarlError, match=expected):
        find()


class SlowLearner:
    written = False

    def save(self, folder, background):
        assert background
        self.written = False

    def finish_save(self, block):
        self.written |= block
        return self.written


def test_a_background_checkpoint_counts_only_once_it_is_written(tmp_path, moe_model):
    config = check_job(str(write_job(tmp_path, moe_model)), []).config
    config = config.model_copy(update={"checkpoint": CheckpointConfig(background=True)})
    store, learner = CheckpointStore(tmp_path / "checkpoints", keep=1), SlowLearner()
    one_rank = SimpleNamespace(run_on_rank0=lambda decision: decision(), barrier=lambda: None)
    origin = ResumePoint.find(config, moe_model, store)
    checkpoints = CheckpointManager(
        config.checkpoint,
        config.model.dtype,
        one_rank,
        store,
        origin,
        learner,
        SimpleNamespace(save=lambda _: None),
    )
    checkpoints.save(1, {})
    assert store.complete() == []
    checkpoints.save(2, {})  # waits for the first
    checkpoints.finalize(block=False)
    assert [path.name for path in store.complete()] == ["step_000001"]
    learner.written = True
    checkpoints.finalize(block=False)
    assert [path.name for path in store.complete()] == ["step_000002"]
    (store.complete()[0] / "tokenizer_config.json").write_text("{}")  # only a checksum can tell
    with pytest.raises(MegarlError, match=r"tokenizer_config.json is truncated"):
        ResumePoint.find(config, moe_model, store)


def test_samples_are_not_kept_when_the_reward_has_changed(saved):
    _, find = saved
    assert find("optimizer.lr=1").keeps_samples
    assert not find("reward.function=megarl.examples.tiny:reward").keeps_samples
