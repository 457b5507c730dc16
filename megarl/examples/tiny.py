"""A random Qwen3-MoE of 130,000 weights, and a task for it: given `371=`, answer `371`."""

import random
from pathlib import Path

from megarl.examples import write_rows

_TOKENS = ["<pad>", "<eos>", "=", *"0123456789"]
_HELD_OUT = 200


def reward(response: str, label: str) -> float:
    """The share of the label's digits that are in their place."""
    return sum(a == b for a, b in zip(response, label, strict=False)) / len(label)


def make(folder: Path) -> None:
    numbers = [f"{number:03d}" for number in range(1000)]
    random.Random(0).shuffle(numbers)
    rows = [{"prompt": f"{number}=", "label": number} for number in numbers]
    write_rows(folder / "eval.jsonl", rows[:_HELD_OUT])
    write_rows(folder / "train.jsonl", rows[_HELD_OUT:])
    _save_tokenizer(folder / "model")
    _save_model(folder / "model")


def _save_tokenizer(folder: Path) -> None:
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({token: i for i, token in enumerate(_TOKENS)}, unk_token="<pad>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    core.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>").save_pretrained(
        folder
    )


def _save_model(folder: Path) -> None:
    import torch
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
    from transformers.utils.logging import disable_progress_bar

    config = Qwen3MoeConfig(
        vocab_size=len(_TOKENS),
        hidden_size=64,
        intermediate_size=128,
        moe_intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        num_experts=8,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        max_position_embeddings=2048,
        tie_word_embeddings=False,
        pad_token_id=_TOKENS.index("<pad>"),
        eos_token_id=_TOKENS.index("<eos>"),
    )
    disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        Qwen3MoeForCausalLM(config).save_pretrained(folder)
