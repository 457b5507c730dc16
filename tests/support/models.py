"""Tiny Hugging Face models, awkward on purpose: tidy sizes and default values hide faults."""

import importlib
import json
import string
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.family import EOS as EOS

# Each file of tests/families that is not a test describes one family.
_FILES = sorted((Path(__file__).parents[1] / "families").glob("*.py"))
FAMILIES = {
    file.stem: importlib.import_module(f"tests.families.{file.stem}").FAMILY
    for file in _FILES
    if not file.stem.startswith(("test_", "conftest"))
}
MOE_FAMILIES = tuple(name for name, family in FAMILIES.items() if family.routed)
# Parameters for a test that starts ranks, which `make test` runs only for the quick families.
EACH_FAMILY = [pytest.param(name, marks=[pytest.mark.slow] * (not FAMILIES[name].quick)) for name in FAMILIES]


def family_of(folder):
    return FAMILIES[json.loads((Path(folder) / "config.json").read_bytes())["model_type"]]


def make_model(name, folder, *, seed=0, **overrides) -> Path:
    """Save a random model of this `model_type` with a tokenizer. Overrides are keys of its config."""
    family = FAMILIES[name]
    config = family.hf_config(family.values(**overrides))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = family.build(config)
        for key, tensor in model.state_dict().items():
            family.randomize(key, tensor)
    family.save(model, Path(folder))
    family.save_config(model.config, Path(folder))
    make_tokenizer(config.get_text_config().vocab_size).save_pretrained(folder)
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
