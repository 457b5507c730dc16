import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from megarl.errors import MegarlError
from megarl.models import read_architecture
from megarl.models.assets import copy_assets
from megarl.models.boxes import Box, Shard
from megarl.weights.source import resolve_model
from megarl.weights.stored import load_weights
from tests.support.models import FAMILIES, MOE_FAMILIES, make_model
from tests.weights.files import assert_same, editing, loaded, quantise, tensors_in

O_PROJ = "model.layers.2.self_attn.o_proj.weight"


# transformers renames all of the other two's tensors, and SGLang cannot read the result either.
@pytest.mark.parametrize("family", [x for x in MOE_FAMILIES if x not in ("deepseek_v4", "nemotron_h")])
def test_fused_experts_load_as_the_published_names_do(family, shared_model, tmp_path):
    folder = shared_model(family)
    FAMILIES[family].load(folder).save_pretrained(tmp_path, save_original_format=False)
    shutil.copy(folder / "config.json", tmp_path)
    assert any(name.endswith("gate_up_proj") for name in tensors_in(tmp_path))
    for each in (tmp_path, folder):
        assert_same(loaded(each), FAMILIES[family].trained(tensors_in(folder)))


@pytest.mark.parametrize("fp8", [False, True])
def test_an_inner_box_lands_in_a_strided_view_of_another_type(folder, fp8):
    expected = quantise(folder) if fp8 else tensors_in(folder)
    memory = torch.zeros(40, 30, dtype=torch.float64)
    load_weights(folder, read_architecture(folder), [Shard(Box(O_PROJ, (7, 13), (30, 20)), memory[::2].T)])
    assert torch.equal(memory[::2].T, expected[O_PROJ][7:37, 13:33].double())
    assert not memory[1::2].any()


def split_in_two(folder):
    tensors = tensors_in(folder)
    (folder / "model.safetensors").unlink()
    places = {name: f"model-0000{1 + (name == O_PROJ)}-of-00002.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({name: x for name, x in tensors.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder / places[O_PROJ]


def without_index(folder):
    split_in_two(folder).unlink()
    (folder / "model.safetensors.index.json").unlink()


def index_of(places):
    return lambda folder: (folder / "model.safetensors.index.json").write_text(json.dumps(places))


def with_tensors(changes, **settings):
    def damage(folder):
        with editing(folder, **settings) as tensors:
            tensors |= changes
            for name in [name for name, x in changes.items() if x is None]:
                del tensors[name]

    return damage


def content(name, data):
    return lambda folder: (folder / name).write_bytes(data)


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
FP8 = {O_PROJ: torch.zeros(48, 96, dtype=torch.float8_e4m3fn)}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 32]}
DAMAGES = {
    r"model-00002-of-00002.safetensors is missing;": lambda folder: split_in_two(folder).unlink(),
    r"model-00002-of-00002.safetensors is missing": without_index,
    r"00002.safetensors is truncated: it has 9,000": lambda folder: os.truncate(split_in_two(folder), 9000),
    r"model.safetensors is truncated: it has 20": lambda folder: os.truncate(
        folder / "model.safetensors", 20
    ),
    r"model.safetensors is truncated: it has 0": content("model.safetensors", b""),
    r"model.safetensors is a Git LFS pointer": content("model.safetensors", LFS),
    r"tokenizer.json is a Git LFS pointer": content("tokenizer.json", LFS),
    r"model.safetensors is not a safetensors file": content("model.safetensors", b"<!DOCTYPE html>"),
    r"model.safetensors has a damaged header": content("model.safetensors", b"\2" + bytes(7) + b"[]"),
    r"pytorch_model.bin holds pickled": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    r"holds no weights": lambda folder: (folder / "model.safetensors").unlink(),
    r"has no config.json": lambda folder: (folder / "config.json").unlink(),
    r"index.json is not a safetensors index": index_of([]),
    r"not a file in its folder": index_of({"weight_map": {O_PROJ: "../model.safetensors"}}),
    r"lacks gone, which": index_of({"weight_map": {"gone": "model.safetensors"}}),
    rf"lacks {O_PROJ}": with_tensors({O_PROJ: None}),
    r"holds model.stray, for which": with_tensors({"model.stray": torch.zeros(1)}),
    rf"{O_PROJ} has the shape \[96, 48\], .* \[48, 96\]": with_tensors({O_PROJ: torch.zeros(96, 48)}),
    rf"{O_PROJ} is int8": with_tensors({O_PROJ: torch.zeros(48, 96, dtype=torch.int8)}),
    r"both hold": with_tensors({"model.layers.1.mlp.experts.down_proj": torch.zeros(8, 48, 24)}),
    r"is quantised, and": with_tensors({}, quantization_config={"quant_method": "gptq"}),
    r"does not describe block-wise FP8": with_tensors(FP8),
    rf"needs {O_PROJ}_scale_inv of the shape \[2, 3\]": with_tensors(FP8, quantization_config=BLOCKS),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_damaged_folder_is_refused_by_name(folder, message):
    DAMAGES[message](folder)
    with pytest.raises(MegarlError, match=message):
        resolve_model(str(folder), weights=True)


def test_a_checkpoints_pickle_runs_no_code(folder, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (folder / ".metadata").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(MegarlError, match="not the metadata of a torch_dist checkpoint"):
        resolve_model(str(folder), weights=True)
    assert not (tmp_path / "ran").exists()


def test_a_hub_name_resolves_from_the_cache_offline_and_without_torch(folder, tmp_path):
    repo, commit = tmp_path / "hub" / "models--org--tiny", "0" * 40
    shutil.copytree(folder, repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    script = (
        "import sys; from megarl.weights.source import resolve_model; import megarl.weights.sync.flags;"
        "import megarl.cli.convert;"
        "print(resolve_model('org/tiny', weights=True), 'torch' in sys.modules, flush=True);"
        "resolve_model('org/absent', weights=False)"
    )
    environment = os.environ | {"HF_HUB_CACHE": str(repo.parent), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout == f"{repo / 'snapshots' / commit} False\n"
    assert (
        "MegarlError: there is no folder 'org/absent', and it is neither in the hub's cache" in result.stderr
    )


def test_a_path_that_is_no_folder_is_refused(folder):
    with pytest.raises(MegarlError, match="is a file"):
        resolve_model(str(folder / "config.json"), weights=False)
    with pytest.raises(MegarlError, match="there is no folder"):
        resolve_model("~nobody-at-all/absent", weights=False)
    with pytest.raises(MegarlError, match="File name too long"):
        resolve_model("x" * 300, weights=False)


def test_assets_travel_without_weights_or_quantisation(folder, tmp_path):
    quantise(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}=")
    copy_assets(folder, dest := tmp_path / "dest")
    assert {file.name for file in folder.iterdir()} - {file.name for file in dest.iterdir()} == {
        "model.safetensors"
    }
    assert "quantization_config" not in json.loads((dest / "config.json").read_text())
    chat = AutoTokenizer.from_pretrained(dest).apply_chat_template(
        [{"role": "user", "content": "1"}], tokenize=False
    )
    assert chat == "1="


def test_a_tied_model_whose_stored_head_is_not_its_embedding_is_refused(tmp_path):
    file = make_model("llama", tmp_path) / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, file)
    load_weights(tmp_path, read_architecture(tmp_path), [])
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + 1}, file)
    with pytest.raises(MegarlError, match="set tie_word_embeddings: false"):
        load_weights(tmp_path, read_architecture(tmp_path), [])
