"""The converter against Megatron's own `dist_checkpointing`. A round trip alone hides a wrong layout."""

import pytest
import torch

from megarl.cli.convert import convert
from megarl.models.assets import copy_assets
from megarl.weights.source import resolve_model
from tests.support.models import FAMILIES
from tests.support.ranks import run_ranks
from tests.weights.files import as_published, assert_same, loaded, tensors_in
from tests.weights.learners import make_learner

pytestmark = pytest.mark.engines

MOE = {"tp": 2, "ep": 2, "pp": 2}
DEFAULT = [("deepseek_v3", MOE), ("qwen3_moe", {"etp": 2, "ep": 2}), ("granitemoe", MOE)]
# The first has no TP, and the second's layers share their choice of keys in pairs.
OWN = {"deepseek_v4": {"ep": 2, "pp": 2, "vpp": 2}, "glm_moe_dsa": {"tp": 2, "pp": 2}}
EVERY = [(family, OWN.get(family, {"tp": 2, "pp": 2, "vpp": 2})) for family in FAMILIES]


def load_with_megatron(other, checkpoint, parallel):
    from megatron.core import dist_checkpointing, parallel_state

    learner = make_learner(other, parallel)
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    chunks = {f"model{i}": chunk for i, chunk in enumerate(learner._chunks)}
    wanted = {name: chunk.sharded_state_dict(metadata=metadata) for name, chunk in chunks.items()}
    state = dist_checkpointing.load(wanted, str(checkpoint))
    for name, chunk in chunks.items():
        chunk.load_state_dict(state[name])
    return [(box, view.numpy().copy()) for box, view in learner.shards()]


@pytest.mark.parametrize(
    ("family", "parallel"), DEFAULT + [pytest.param(*case, marks=pytest.mark.slow) for case in EVERY]
)
def test_megatron_loads_the_result_under_any_layout(family, parallel, shared_model, tmp_path):
    source = shared_model(family)
    convert(str(source), tmp_path / "megatron", 0.005)
    expected = tensors_in(source)
    for shards in run_ranks(
        4, load_with_megatron, shared_model(family, seed=1), tmp_path / "megatron", parallel
    ):
        for box, values in shards:
            place = tuple(slice(at, at + n) for at, n in zip(box.start, box.shape, strict=True))
            assert torch.equal(torch.from_numpy(values), expected[box.name][place]), box


def save_with_megatron(source, checkpoint):
    make_learner(source, MOE, "bfloat16").save(checkpoint)


def test_a_training_checkpoint_converts_and_loads(folder, tmp_path):
    (checkpoint := tmp_path / "step_000001").mkdir()
    run_ranks(4, save_with_megatron, as_published(folder), checkpoint)
    copy_assets(folder, checkpoint)
    (checkpoint / "run").mkdir()
    (checkpoint / "run" / "buffer.safetensors").write_text("the run's own")
    trained = {name: x for name, x in tensors_in(folder).items() if not name.startswith("model.layers.4.")}

    convert(str(checkpoint), tmp_path / "hf", 0.005, verify=True)
    assert_same(tensors_in(tmp_path / "hf"), trained)
    resolved = resolve_model(str(checkpoint), weights=True)
    assert_same(loaded(resolved), {name: x.float() for name, x in trained.items()})
