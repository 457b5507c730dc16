"""The forms in which published tensors differ from Megatron's, through loading, conversion and export."""

import json
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from megarl.cli.convert import convert
from megarl.errors import MegarlError
from megarl.models import families
from megarl.models.architecture import Architecture, ModelNames
from megarl.models.blocks.dense_mlp import DenseMLP
from megarl.models.boxes import Box, Shard
from megarl.models.tensors import one_expert, sections, transposed, whole
from megarl.weights.export import export_model
from megarl.weights.formats.torch_dist import read_tensors
from megarl.weights.stored import StoredWeights
from tests.support.ranks import run_ranks
from tests.weights.files import assert_same, editing, loaded, tensors_in

ROOT = "model.language_model."
CONVOLUTION, FUSED, TURNED = (f"{ROOT}layers.0.{name}" for name in ("conv1d.weight", "fused", "turned"))
CARRIED = {"model.visual.patches.weight": (4, 3, 2, 2, 2), "mtp.experts.down_proj": (3, 5, 4)}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}


@dataclass(frozen=True)
class OddBlock(DenseMLP):
    def tensors(self, layer, hidden):
        return sections("mixer.conv1d.weight", CONVOLUTION, {"query": 4, "value": 8}, 1, 3, groups=2) | {
            "mlp.experts.experts.linear_fc1.weight": whole(FUSED, 3, 8, hidden),
            "mlp.experts.experts.linear_fc2.weight": transposed(TURNED, 3, hidden, 96),
        }


class OddArchitecture(Architecture):
    spellings = {
        f"{half}.{expert}": one_expert(FUSED, expert, first, 4, 10)
        for expert in range(3)
        for half, first in (("gate", 0), ("up", 4))
    }


ODD = OddArchitecture(
    **{"family": "odd", "vocab_size": 7, "max_positions": 8, "hidden_size": 10, "norm_eps": 1e-6},
    **{"tied": False, "pad_token": None, "rope": None, "layers": ((OddBlock(4),),)},
    names=ModelNames(ROOT, f"{ROOT}embed_tokens.weight", f"{ROOT}norm.weight"),
    carried=("model.visual.*", "mtp.*"),
)


def save(folder, **settings):
    folder.mkdir(exist_ok=True)
    random = torch.Generator().manual_seed(0)
    shapes = (ODD.hf_shapes | CARRIED).items()
    tensors = {name: torch.randn(shape, generator=random).bfloat16() for name, shape in shapes}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "odd", **settings}))
    return folder


def pack(folder):
    """Replace the transposed tensor by MXFP4 with every code and scale. Returns transformers' reading."""
    random = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (3, 10, 3, 16), generator=random, dtype=torch.uint8)
    scales = torch.randint(100, 140, (3, 10, 3), generator=random, dtype=torch.uint8)
    scales[0, 0] = torch.tensor([0, 1, 252])
    with editing(folder, **MXFP4) as tensors:
        meant = tensors | {TURNED: convert_moe_packed_tensors(blocks, scales)}
        del tensors[TURNED]
        tensors |= {f"{TURNED}_blocks": blocks, f"{TURNED}_scales": scales}
    return meant


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "odd", lambda _: ODD)
    return save(tmp_path / "source")


def there_and_back(source, bucket_mb=0.0002):
    convert(str(source), source.with_name("megatron"), bucket_mb, verify=True)
    convert(str(source.with_name("megatron")), source.with_name("back"), bucket_mb, verify=True)
    return source.with_name("back")


def test_every_form_goes_there_and_back_with_the_untrained_tensors(source):
    assert_same(tensors_in(there_and_back(source)), tensors_in(source))


def test_megatron_gets_each_section_as_one_chunk_and_each_expert_as_one(source):
    there_and_back(source, bucket_mb=1)
    tensors = read_tensors(source.with_name("megatron"), ("decoder.layers.",))
    assert {
        key.removeprefix("decoder.layers.0."): (x.shape, len(x.chunks)) for key, x in tensors.items()
    } == {
        "mixer.conv1d.weight.query": ((4, 1, 3), 1),
        "mixer.conv1d.weight.value": ((8, 1, 3), 1),
        "mlp.experts.experts.linear_fc1.weight": ((3, 8, 10), 3),
        "mlp.experts.experts.linear_fc2.weight": ((3, 10, 96), 3),
    }


def test_experts_that_are_stored_one_by_one_come_back_fused_and_must_be_whole(source):
    fused = tensors_in(source)
    with editing(source) as tensors:
        for expert, matrix in enumerate(tensors.pop(FUSED)):
            tensors |= {f"gate.{expert}": matrix[:4].clone(), f"up.{expert}": matrix[4:].clone()}
    assert_same(tensors_in(there_and_back(source)), fused)
    with editing(source) as tensors:
        del tensors["up.1"]
    with pytest.raises(MegarlError, match=f"lacks part of {FUSED}"):
        loaded(source)
    with editing(source) as tensors:
        tensors[FUSED] = fused[FUSED]
    with pytest.raises(MegarlError, match=rf"up\.2 and {FUSED} both hold"):
        loaded(source)


def test_mxfp4_comes_back_as_transformers_dequantises_it(source, capsys):
    meant = pack(source)
    back = there_and_back(source)
    assert "Dequantised 1 tensors from MXFP4" in capsys.readouterr().out
    assert_same(tensors_in(back), meant)
    assert tensors_in(back)[TURNED].view(torch.int16).equal(meant[TURNED].view(torch.int16))  # -0 too
    assert "quantization_config" not in (back / "config.json").read_text()


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("packed"))
    return pack(folder)[TURNED], StoredWeights(folder, ODD)


@given(st.data())
def test_any_box_of_an_mxfp4_tensor_is_read_right(packed, data):
    meant, stored = packed
    start = tuple(data.draw(st.integers(0, n - 1)) for n in meant.shape)
    shape = tuple(data.draw(st.integers(1, n - at)) for at, n in zip(start, meant.shape, strict=True))
    shard = Shard(Box(TURNED, start, shape), torch.empty(shape))
    stored.fill([shard])
    assert shard.view.equal(meant[shard.box.within(Box.whole(TURNED, meant.shape))].float())


DAMAGES = {
    rf"needs {TURNED}_scales": {f"{TURNED}_scales": torch.zeros(3, 10, 2, dtype=torch.uint8)},
    rf"{TURNED}_blocks is not MXFP4": {f"{TURNED}_blocks": torch.zeros(3, 10, 48, dtype=torch.uint8)},
    "both hold": {TURNED: torch.zeros(3, 96, 10)},
}


@pytest.mark.parametrize("message", DAMAGES)
def test_damaged_mxfp4_is_refused_by_name(source, message):
    pack(source)
    with editing(source) as tensors:
        tensors |= DAMAGES[message]
    with pytest.raises(MegarlError, match=message):
        loaded(source)


def export_halves(source, dest):
    """On each of two ranks, which hold half the rows of each of Megatron's tensors."""
    architecture, shards = ODD, []
    for layout in architecture.megatron_tensors.values():
        first, rows = (
            (layout.shape[0] // 2, layout.shape[0]) if dist.get_rank() else (0, layout.shape[0] // 2)
        )
        view = torch.empty(rows - first, *layout.shape[1:], dtype=torch.bfloat16)
        shards += layout.cut((first, *[0] * (view.ndim - 1)), view)
    StoredWeights(source, architecture).fill(shards)
    export_model(source, dest, architecture, shards, dist.group.WORLD, bucket_bytes=300)


@pytest.mark.engines
def test_an_export_has_the_published_forms_and_the_untrained_tensors(source, tmp_path):
    meant = pack(source)
    run_ranks(2, export_halves, source, tmp_path / "hf")
    assert_same(tensors_in(tmp_path / "hf"), meant)
