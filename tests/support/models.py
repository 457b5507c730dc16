"""Tiny Hugging Face models, awkward on purpose: tidy sizes and default values hide faults."""

import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

EOS = 1
COMMON = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "bos_token_id": None,
    "eos_token_id": EOS,
}
DEEPSEEK_MLPS = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 2.5,
}
FAMILIES = {
    "qwen3_moe": {
        "head_dim": 16,
        "moe_intermediate_size": 24,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
    },
    "deepseek_v3": DEEPSEEK_MLPS
    | {
        "n_group": 2,
        "topk_group": 1,
        "num_key_value_heads": 8,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 12,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 4.0,
            "original_max_position_embeddings": 64,
            "mscale": 1.0,
            "mscale_all_dim": 0.8,
        },
    },
    "glm4_moe": DEEPSEEK_MLPS
    | {"n_group": 1, "topk_group": 1, "head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "granitemoe": {
        "tie_word_embeddings": True,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "attention_multiplier": 0.25,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3": {"head_dim": 16},
    "qwen2": {"rms_norm_eps": 1e-3},
    "llama": {
        "head_dim": 16,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 4.0,
            "original_max_position_embeddings": 64,
            "low_freq_factor": 1.5,
            "high_freq_factor": 5.0,
        },
    },
}
MOE_FAMILIES = ("qwen3_moe", "deepseek_v3", "glm4_moe", "granitemoe", "mixtral")


def make_model(family, folder, *, seed=0, **overrides) -> Path:
    """Save a random model of this `model_type` with a tokenizer. Overrides are keys of its config."""
    values = COMMON | FAMILIES[family] | overrides
    config = AutoConfig.for_model(family, **values | {"rope_parameters": dict(values["rope_parameters"])})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config)
        for name, tensor in model.state_dict().items():
            if "norm" in name:
                tensor.uniform_(0.5, 1.5)
            elif name.endswith("bias"):
                tensor.uniform_(-0.2, 0.2)
    model.save_pretrained(folder)
    make_tokenizer(config.vocab_size).save_pretrained(folder)
    return Path(folder)


def make_tokenizer(size):
    """One token for each character: pad, end, "=", the digits, then as much of ASCII as fits."""
    # Byte-level, since for some families transformers rebuilds the tokenizer as one. Ġ is a space.
    characters = dict.fromkeys("=" + string.digits + "ĠĊ" + string.ascii_letters + string.punctuation)
    vocabulary = {token: i for i, token in enumerate(["<pad>", "<eos>", *characters][:size])}
    core = Tokenizer(models.BPE(vocabulary, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")
