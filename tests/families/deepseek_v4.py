import re

import torch
from safetensors.torch import save_file

from tests.support.family import Family, Recipe, Sync, edit_config

_YARN = {
    "type": "yarn",
    "factor": 16,
    "original_max_position_embeddings": 256,
    "beta_fast": 32,
    "beta_slow": 1,
}
# From transformers' names to the published ones.
_RENAMES = {
    r"^model\.": "",
    "embed_tokens": "embed",
    "lm_head": "head",
    r"hc_head\.hc_": "hc_head_",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    "self_attn": "attn",
    "mlp": "ffn",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"compressor\.indexer\.(scorer\.)?(weights_proj|q_b_proj)": r"indexer.\2",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.kv_norm": "compressor.norm",
    r"compressor\.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "kv_proj": "wkv",
    r"([qo]_[ab])_proj": r"w\1",
    "q_a_norm": "q_norm",
    "sinks": "attn_sink",
    "e_score_correction_bias": "bias",
    "gate_proj": "w1",
    "down_proj": "w2",
    r"\.up_proj": ".w3",
}
_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


class V4(Family):
    def values(self, **overrides):
        values = super().values(**overrides)
        del values["intermediate_size"], values["rope_parameters"]
        return values

    def randomize(self, name, tensor):
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 8).argsort()[:, :2])
        elif name.endswith(("norm.weight", "scale")):
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(0, 1.0 if name.endswith(("sinks", "position_bias", "base")) else 0.1)

    def save(self, model, folder):
        tensors = {}
        for name, tensor in model.state_dict().items():
            for old, new in _RENAMES.items():
                name = re.sub(old, new, name)
            block, _, leaf = name.rpartition(".")
            if not block.endswith(".experts"):
                tensors[name] = tensor.clone()
                continue
            keys = ("w1", "w3") if leaf == "gate_up_proj" else ("w2",)
            for number, matrix in enumerate(tensor):
                for key, piece in zip(keys, matrix.chunk(len(keys)), strict=True):
                    tensors[f"{block}.{number}.{key}.weight"] = piece.clone()
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    def save_config(self, config, folder):
        def published(values):
            rope = {key: x for key, x in values.pop("rope_parameters")["compress"].items() if key in _YARN}
            del values["compress_rates"], values["partial_rotary_factor"]
            return values | {
                "architectures": ["DeepseekV4ForCausalLM"],
                "rope_scaling": rope,
                "compress_ratios": [_RATIOS[kind] for kind in values.pop("layer_types")],
                "num_hash_layers": values.pop("mlp_layer_types").count("hash_moe"),
                "topk_method": "noaux_tc",
            }

        config.save_pretrained(folder)
        edit_config(
            folder, lambda values: {k: v for k, v in published(values).items() if "layer_types" not in k}
        )

    def scores(self, logits):
        return torch.nn.functional.softplus(logits).sqrt()

    def refused_layout(self, parallel):
        return "parallel.tp must be 1" if "tp" in parallel else None


FAMILY = V4(
    name="deepseek_v4",
    tiny={
        "hidden_size": 64,
        "compress_ratios": [0, 4, 128, 4],
        "num_hash_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "q_lora_rank": 24,
        "o_groups": 2,
        "o_lora_rank": 16,
        "index_n_heads": 32,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "swiglu_limit": 2.0,  # low enough to be reached
        "max_position_embeddings": 4096,
        "rope_theta": 500.0,
        "compress_rope_theta": 4000.0,
        "rope_scaling": _YARN,
        "num_nextn_predict_layers": 0,
    },
    quick=True,
    routed=True,
    divides={"cp": 2},
    carried=("mtp.",),
    layouts=({"cp": 2, "pp": 2, "ep": 2}, {"pp": 2, "vpp": 2}),
    refused=(("head_dim", 64), ("index_topk", 16), ("compress_ratios", None), ("scoring_func", "sigmoid")),
    syncs=(Sync({"cp": 2, "pp": 2, "ep": 2}, {"tp": 2, "ep": 2}),),
    recipes={
        "deepseek-v4-flash": Recipe(
            284.3, {"rope_scaling": _YARN | {"original_max_position_embeddings": 65536}}
        )
    },
)
