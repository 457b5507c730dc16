import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from megarl.models import read_architecture
from megarl.models.boxes import Box
from megarl.models.tensors import interleaved, stacked
from tests.support.models import FAMILIES, make_model

DEEPSEEK_V3 = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


def part_of(tensor, box):
    return tensor[box.within(Box.whole(box.name, tensor.shape))]


@pytest.mark.parametrize("family", FAMILIES)
def test_names_are_those_that_transformers_writes_and_holds(family, tmp_path):
    architecture = read_architecture(make_model(family, tmp_path))
    stored = FAMILIES[family].trained(load_file(tmp_path / "model.safetensors"))
    assert architecture.hf_shapes == {name: tuple(tensor.shape) for name, tensor in stored.items()}
    if family == "deepseek_v4":  # transformers' names for it are in no published file, and SGLang reads none
        return
    loaded = FAMILIES[family].load(tmp_path).state_dict()
    root, renamed = architecture.names.root, architecture.names.loaded_root
    held = {name.replace(renamed or root, root, 1): tensor for name, tensor in loaded.items()}
    # In memory, transformers 5 uses the other spellings.
    respelt = {name for name in held.keys() - stored.keys() if not architecture.ignored(name)}
    assert respelt <= architecture.spellings.keys()
    for name in respelt:
        layout = architecture.spellings[name]
        shards = layout.cut((0,) * len(layout.shape), held[name])
        assert sum(box.numel for box, _ in shards) == held[name].numel()
        assert all(view.equal(part_of(stored[box.name], box)) for box, view in shards)


@given(st.data())
def test_any_region_is_cut_into_the_right_boxes_without_its_padding(data):
    tensors = {name: torch.randn(rows, 3) for name, rows in {"q0": 8, "k0": 2, "q1": 8, "k1": 2}.items()}
    layout = stacked(interleaved({f"q{i}": 4, f"k{i}": 1}, 3, groups=2) for i in range(2))
    padded = torch.full((2, 13, 3), math.nan)
    for i in range(2):
        q, k = tensors[f"q{i}"], tensors[f"k{i}"]
        padded[i, :10] = torch.cat([q[:4], k[:1], q[4:], k[1:]])
    start = [data.draw(st.integers(0, n - 1)) for n in padded.shape]
    view = padded[tuple(slice(at, data.draw(st.integers(at + 1, 13))) for at in start)]
    shards = layout.cut(start, view.squeeze(0))
    assert sum(box.numel for box, _ in shards) == view.isfinite().sum()
    assert all(part.equal(part_of(tensors[box.name], box)) for box, part in shards)


def test_deepseek_v3_has_its_published_size_and_pickles_small(read):
    architecture = read("deepseek_v3", **DEEPSEEK_V3)
    assert len(architecture.hf_shapes) == 45395
    assert round(sum(map(math.prod, architecture.hf_shapes.values())) / 1e9) == 671
    assert len(pickle.dumps(architecture)) < 3000
    assert pickle.loads(pickle.dumps(architecture)) == architecture


def test_only_known_extra_tensors_are_ignored(read):
    untied, tied = read("deepseek_v3"), read("llama")
    assert untied.ignored("model.layers.4.eh_proj.weight")
    assert tied.ignored("model.layers.0.self_attn.rotary_emb.inv_freq") and tied.ignored("lm_head.weight")
    assert not any(map(untied.ignored, [*untied.hf_shapes, "model.layers.5.eh_proj.weight"]))
    assert not tied.ignored("model.layers.4.mlp.up_proj.weight")
