"""Keys from slime and verl are answered with ours."""

import re

import pytest

from megarl.config.foreign_keys import EQUIVALENTS, our_key_for
from megarl.config.validation import keys
from megarl.errors import ConfigError
from megarl.job.preflight import check_job
from tests.support.recipes import write_shapes
from tests.support.runs import ROOT, write_job

PAGE = (ROOT / "docs/migrating.md").read_text()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("kl_loss_coef", "algorithm.kl_coef"),
        ("algorithm.kl_loss_coef", "algorithm.kl_coef"),
        ("rollout_batch_size", "rollout.prompts_per_step"),
        ("data.train_batch_size", "rollout.prompts_per_step"),
        ("n-samples-per-prompt", "rollout.group_size"),
        ("rollout.n", "rollout.group_size"),
        ("actor_rollout_ref.rollout.n", "rollout.group_size"),
        ("data.max_response_length", "rollout.max_new_tokens"),
        ("algorithm.adv_estimator", "algorithm.advantage"),
        ("data.val_files", "data.eval"),
        ("trainer.critic_warmup", None),
    ],
)
def test_it_gets_our_name_or_no_guess(tmp_path, moe_model, theirs, ours):
    with pytest.raises(ConfigError) as refusal:
        check_job(str(write_job(tmp_path, moe_model)), [f"{theirs}=1"], inputs=False)
    assert "did you mean" not in str(refusal.value)
    assert (f"megarl calls that {ours} " if ours else "lists them all") in str(refusal.value)


def test_the_page_has_the_same_table_and_all_our_keys_exist():
    known = dict(keys())
    for ours, names in EQUIVALENTS.items():
        assert ours in known or ours.startswith("rollout.servers.args."), ours
        [row] = [line for line in PAGE.splitlines() if line.startswith(f"| `{ours}`")]
        for theirs in " ".join(names).split():
            assert our_key_for(theirs) == ours
            assert theirs in row.replace("-", "_")


def test_the_translated_recipe_is_a_config(tmp_path):
    (job := tmp_path / "job.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", PAGE)[1])
    model = write_shapes("qwen3-30b-a3b", tmp_path / "model")
    assert check_job(str(job), [f"model.path={model}"], inputs=False).config.cluster.colocate
