import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megarl.cli.convert import Dtype, convert
from megarl.errors import MegarlError
from megarl.weights.convert.to_megatron import MegatronFiles
from megarl.weights.source import resolve_model
from megarl.weights.stored import StoredWeights
from tests.support.models import FAMILIES
from tests.weights.files import (
    BIAS,
    as_published,
    assert_same,
    editing,
    loaded,
    quantise,
    tensors_in,
    whole_shards,
)

SMALL = 0.004  # MiB: less than most tensors, so that there are many chunks and files


def there_and_back(source, tmp_path, bucket_mb=SMALL, **options):
    convert(str(source), tmp_path / "megatron", bucket_mb, verify=True, **options)
    convert(str(tmp_path / "megatron"), tmp_path / "back", bucket_mb, verify=True)
    return tmp_path / "back"


def stamps(folder):
    return {file.name: file.stat().st_ino for file in folder.glob("__*.distcp")}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_goes_there_and_back_bit_for_bit_with_its_assets(family, shared_model, tmp_path):
    source = shared_model(family)
    back = there_and_back(source, tmp_path)
    assert_same(tensors_in(back), tensors_in(source))
    trained = {name: x.float() for name, x in FAMILIES[family].trained(tensors_in(source)).items()}
    assert_same(loaded(resolve_model(str(tmp_path / "megatron"), weights=True)), trained)
    for file in source.glob("*.json"):
        assert (back / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("bucket_mb", [SMALL, 64])
def test_types_are_kept_and_untrained_tensors_are_carried_and_listed(folder, tmp_path, capsys, bucket_mb):
    with editing(as_published(folder)) as tensors:
        tensors["model.layers.4.steps"] = torch.tensor(7)
        tensors["model.layers.4.nothing"] = torch.zeros(0, 3)
    assert_same(tensors_in(there_and_back(folder, tmp_path, bucket_mb)), tensors_in(folder))
    assert "does not train them: model.layers.4.eh_proj.weight" in capsys.readouterr().out
    assert len(json.loads((tmp_path / "back" / "conversion.json").read_text())["untrained"]) == 4


def test_a_missing_prediction_layer_is_reported(folder, tmp_path, capsys):
    with editing(folder, num_nextn_predict_layers=1):
        pass
    convert(str(folder), tmp_path / "dest")
    assert "multi-token prediction, which the source does not hold" in capsys.readouterr().out


def test_a_tied_model_that_stores_only_its_head_converts(shared_model, tmp_path):
    source = shutil.copytree(shared_model("llama", tie_word_embeddings=True), tmp_path / "source")
    expected = tensors_in(source)
    with editing(source) as tensors:
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    assert_same(loaded(source), expected)
    assert_same(tensors_in(there_and_back(source, tmp_path)), expected)


@pytest.mark.parametrize(("value", "dtype"), [(1e5, "float16"), (-65520.0, "float16"), (3.4e38, "bfloat16")])
def test_a_weight_that_a_cast_would_make_infinite_is_named(folder, tmp_path, value, dtype):
    with editing(folder) as tensors:
        tensors["model.norm.weight"][1:3] = torch.tensor([torch.nan, value])
    message = f"model.norm.weight holds .*, and the largest {dtype} is"
    with pytest.raises(MegarlError, match=message):
        convert(str(folder), tmp_path / "dest", dtype=Dtype(dtype), verify=True)
    assert not (tmp_path / "dest/config.json").exists()
    with pytest.raises(MegarlError, match=message):
        whole_shards(folder, getattr(torch, dtype))  # as a learner of that type does


def test_a_cast_may_round_to_its_largest_value(folder):
    with editing(folder) as tensors:
        tensors["model.norm.weight"][:2] = torch.tensor([65519.0, -torch.inf])
    cast = {box.name: view for box, view in whole_shards(folder, torch.float16)}
    assert cast["model.norm.weight"][:2].tolist() == [65504.0, -torch.inf]


def test_a_cast_spares_the_router_bias(folder, tmp_path):
    back = there_and_back(as_published(folder), tmp_path, dtype=Dtype.float16)
    source = tensors_in(folder)
    assert_same(tensors_in(back), {name: x if "e_score" in name else x.half() for name, x in source.items()})
    assert tensors_in(back)[BIAS].unique().numel() == 8
    assert json.loads((back / "config.json").read_text())["dtype"] == "float16"


def test_block_fp8_is_dequantised(folder, tmp_path):
    meant = quantise(as_published(folder))
    back = there_and_back(folder, tmp_path)
    assert_same(
        tensors_in(back), {name: x if "e_score" in name else x.bfloat16() for name, x in meant.items()}
    )
    assert "quantization_config" not in json.loads((back / "config.json").read_text())


def test_a_killed_conversion_looks_unfinished_and_resumes(folder, tmp_path):
    dest = tmp_path / "dest"
    script = f"""
import os, pathlib
from megarl.cli.convert import convert
from megarl.weights.stored import StoredWeights
fill, left = StoredWeights.fill, iter(range(60))
StoredWeights.fill = lambda *args: fill(*args) if next(left, None) is not None else os.kill(os.getpid(), 9)
convert({str(folder)!r}, pathlib.Path({str(dest)!r}), {SMALL})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    done = stamps(dest)
    assert done and list(dest.glob(".*.part"))
    assert not (dest / "metadata.json").exists()
    with pytest.raises(MegarlError, match="is an unfinished conversion"):
        resolve_model(str(dest), weights=False)
    with pytest.raises(MegarlError, match="with other options"):
        convert(str(folder), dest, 2 * SMALL)

    convert(str(folder), dest, SMALL)
    assert done.items() < stamps(dest).items()
    assert not list(dest.glob(".*.part"))
    assert_same(loaded(dest), tensors_in(folder))


def test_a_changed_source_is_not_mixed_into_an_unfinished_conversion(folder, tmp_path):
    convert(str(folder), tmp_path / "dest", SMALL, shard="0/2")
    os.utime(folder / "model.safetensors", (1, 1))
    with pytest.raises(MegarlError, match="a conversion of other files"):
        convert(str(folder), tmp_path / "dest", SMALL, shard="1/2")


def test_tasks_of_a_slurm_array_share_the_work_and_the_last_one_finishes(folder, tmp_path, monkeypatch):
    for name, value in {"COUNT": "3", "MIN": "1", "MAX": "3"}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", value)
    for source, dest in ((folder, tmp_path / "megatron"), (tmp_path / "megatron", tmp_path / "back")):
        for task in "312":
            assert not (dest / "config.json").exists()
            monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
            convert(str(source), dest, SMALL)
        convert(str(source), dest, SMALL)  # a task that is requeued, or has no files, finds it finished
    assert_same(tensors_in(tmp_path / "back"), tensors_in(folder))
    monkeypatch.setenv("SLURM_ARRAY_TASK_MAX", "5")
    with pytest.raises(MegarlError, match="not consecutive"):
        convert(str(folder), tmp_path / "other")


def test_verification_names_a_damaged_tensor(folder, tmp_path):
    back = there_and_back(folder, tmp_path, 64)
    with (back / "model.safetensors").open("r+b") as stream:
        stream.seek(-2, os.SEEK_END)
        stream.write(b"\xff")
    with pytest.raises(MegarlError, match=r"failed verification: lm_head.weight differs"):
        convert(str(tmp_path / "megatron"), back, 64, verify=True)


def test_a_result_that_fails_verification_does_not_look_finished(folder, tmp_path, monkeypatch):
    write = MegatronFiles.write

    def faulty(self, name, stream):
        yield from write(self, name, stream)
        stream.seek(5000)  # within the embedding
        stream.write(b"noise")

    monkeypatch.setattr(MegatronFiles, "write", faulty)
    with pytest.raises(MegarlError, match="failed verification"):
        convert(str(folder), tmp_path / "dest", verify=True)
    assert not {"config.json", "metadata.json"} & {file.name for file in (tmp_path / "dest").iterdir()}


def test_no_more_than_a_bucket_is_read_at_a_time(folder, tmp_path, monkeypatch):
    fill, sizes = StoredWeights.fill, []

    def measured(self, shards):
        sizes.append(sum(shard.view.nbytes for shard in shards))
        fill(self, shards)

    monkeypatch.setattr(StoredWeights, "fill", measured)
    there_and_back(folder, tmp_path)
    assert max(sizes) <= SMALL * 2**20 < max(x.nbytes for x in tensors_in(folder).values())


def test_a_full_disk_is_explained(folder, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(MegatronFiles, "write", full)
    with pytest.raises(MegarlError, match=r"cannot write .* No space left"):
        convert(str(folder), tmp_path / "dest")


def test_a_damaged_checkpoint_is_refused_by_name(folder, tmp_path):
    convert(str(folder), checkpoint := tmp_path / "megatron", SMALL)
    file = checkpoint / "__3_0.distcp"
    for damage, message in (
        (lambda: file.write_bytes(bytes(file.stat().st_size)), " is damaged in the chunk"),
        (lambda: os.truncate(file, 100), " is truncated"),
        (file.unlink, " is missing"),
    ):
        damage()
        with pytest.raises(MegarlError, match=f"__3_0.distcp{message}"):
            convert(str(checkpoint), tmp_path / "back")


@pytest.mark.parametrize(
    "options",
    [{"shard": "2/2"}, {"shard": "1"}, {"shard": "0/0"}, {"bucket_mb": 0}, {"bucket_mb": float("nan")}],
)
def test_bad_options_are_refused_before_anything_is_written(folder, tmp_path, options):
    with pytest.raises(MegarlError, match="must be"):
        convert(str(folder), tmp_path / "dest", **options)
    assert not (tmp_path / "dest").exists()


@pytest.mark.engines
def test_the_tool_converts_and_then_refuses_the_folder_that_it_filled(folder, tmp_path):
    tool = Path(__file__).parents[2] / "tools" / "convert_hf.py"
    command = [sys.executable, tool, folder, tmp_path / "dest", "--bucket-mb", "1"]
    first, second = (subprocess.run(command, capture_output=True, text=True) for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 1)
    assert "is a Megatron checkpoint" in first.stdout
    assert second.stderr.startswith(f"error: {tmp_path / 'dest'} is not empty")
    with pytest.raises(MegarlError, match=r"is not empty: it holds config\.json"):
        convert(str(tmp_path / "dest"), folder)
