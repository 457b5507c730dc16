"""Models that are wide enough for FP8's blocks, and the codes that ranks should make of them."""

from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from megarl.cluster.peers import Peers
from megarl.models import read_architecture
from megarl.models.blocks.sizes import ServerRanks
from megarl.models.boxes import Box, Shard
from megarl.models.fp8 import Fp8Tensors
from megarl.weights.quantise import Quantiser
from tests.learner.cases import make_learner
from tests.support.models import make_model

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "initializer_range": 0.05}
HEADS = {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
LATENT = {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128}
LATENT |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 64, "moe_intermediate_size": 128}
HYBRID = {"linear_key_head_dim": 64, "linear_value_head_dim": 32, "num_hidden_layers": 4}
SIZES = {
    "qwen3_moe": HEADS | {"moe_intermediate_size": 384},
    "deepseek_v3": LATENT,
    "glm4_moe": HEADS | {"moe_intermediate_size": 128, "intermediate_size": 320},  # which stays unquantised
    "qwen3_5_moe": HEADS | HYBRID | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128},
    "qwen3": HEADS,
}


def wide_model(family, folder):
    return make_model(family, folder, **WIDE | SIZES[family])


def quantised(weight):
    """Codes and scales, block by block, with none of megarl's code."""
    codes, scales = torch.empty_like(weight), torch.empty_like(weight[..., ::128, ::128])
    for i in range(scales.shape[-2]):
        for j in range(scales.shape[-1]):
            block = ..., slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128)
            scales[..., i, j] = weight[block].abs().amax((-2, -1)) / 448
            codes[block] = (weight[block] / scales[..., i, j, None, None]).to(torch.float8_e4m3fn).float()
    return codes, scales


def served_boxes(config, agree):
    learner, architecture = make_learner(config), read_architecture(Path(config.model.path))
    tensors = Fp8Tensors(architecture, ServerRanks(1, 1, {}))
    ranks = Peers(dist.new_group(backend="gloo"))
    quantiser = Quantiser(architecture, tensors, learner.shards, ranks, learner.shard_groups)
    if not agree:
        quantiser._agree = lambda largest: None
    return [(shard.box, shard.part(shard.box).detach().float().cpu().numpy()) for shard in quantiser()]


def quantised_names(folder, tp=1, ep=1):
    return Fp8Tensors(read_architecture(folder), ServerRanks(tp, ep, {})).names


def have_whole_tensors_codes(folder, ranks_boxes):
    expected, names = load_file(folder / "model.safetensors"), quantised_names(folder)
    for name in names:
        expected[name], expected[f"{name}_scale_inv"] = quantised(expected[name])
    boxes = [each for rank in ranks_boxes for each in rank]
    assert {box.name for box, _ in boxes} >= {f"{name}_scale_inv" for name in names}
    whole = {name: Shard(Box.whole(name, tensor.shape), tensor) for name, tensor in expected.items()}
    return all(whole[box.name].part(box).equal(torch.tensor(values)) for box, values in boxes)
