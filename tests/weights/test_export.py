import json
import resource
import signal

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from megarl.errors import MegarlError
from megarl.models import read_architecture
from megarl.weights.export import export_model
from tests.support.ranks import run_ranks
from tests.weights.files import as_published, assert_same, editing, tensors_in
from tests.weights.learners import make_learner

pytestmark = pytest.mark.engines


def export(source, dest, parallel, dtype="float32", bucket_bytes=3000, full_disk_on=None):
    shards = make_learner(source, parallel, dtype).shards()
    if dist.get_rank() == full_disk_on:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
    try:
        export_model(
            source, dest, read_architecture(source), shards, dist.group.WORLD, bucket_bytes=bucket_bytes
        )
    except MegarlError as error:
        return str(error)


@pytest.mark.parametrize("parallel", [{"tp": 2, "ep": 2, "pp": 2}, {"etp": 2, "ep": 2}])
def test_a_half_precision_export_keeps_the_float32_bias_and_the_untrained_layer(folder, tmp_path, parallel):
    as_published(folder)
    assert run_ranks(4, export, folder, tmp_path / "hf", parallel, "bfloat16") == [None] * 4
    assert_same(tensors_in(tmp_path / "hf"), tensors_in(folder))


def test_a_tied_export_replaces_the_earlier_one_and_reloads_tied_in_the_learners_type(shared_model, tmp_path):
    source, dest = shared_model("granitemoe"), tmp_path / "hf"
    dest.mkdir()
    (dest / "model-00001-of-00002.safetensors").write_text("earlier")
    run_ranks(4, export, source, dest, {"tp": 2, "pp": 2}, "float16", 1 << 20)
    assert_same(tensors_in(dest), {name: x.half() for name, x in tensors_in(source).items()})
    model = AutoModelForCausalLM.from_pretrained(dest)
    assert model.dtype == torch.float16
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert [file.name for file in tmp_path.iterdir()] == ["hf"]


def test_the_sources_copy_of_a_tied_head_is_not_exported(folder, tmp_path):
    with editing(folder, tie_word_embeddings=True, num_nextn_predict_layers=1) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    run_ranks(1, export, folder, tmp_path / "hf", {})
    assert "lm_head.weight" not in tensors_in(tmp_path / "hf")
    assert json.loads((tmp_path / "hf" / "config.json").read_text())["tie_word_embeddings"]


def test_a_full_disk_on_one_rank_fails_all_and_keeps_the_earlier_model(folder, tmp_path):
    (dest := tmp_path / "hf").mkdir()
    (dest / "earlier").touch()
    errors = run_ranks(2, export, folder, dest, {"tp": 2}, "float32", 3000, 1)
    assert errors[0] == errors[1]
    assert "File too large" in errors[0]
    assert [file.name for file in dest.iterdir()] == ["earlier"]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["hf", "source"]
