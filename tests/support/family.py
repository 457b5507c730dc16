"""What a file in tests/families says of its family. The generic tests then run for it."""

import copy
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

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


@dataclass(frozen=True)
class Recipe:
    """The published model that a file in configs/ names."""

    billions: float  # of weights, as its makers state them
    sizes: dict  # of its config.json, where they differ from transformers' defaults


@dataclass(frozen=True)
class Sync:
    """The layouts on the two sides of a sync: `parallel` for 4 learner ranks, and `rollout.servers`."""

    learner: dict
    server: dict
    model: dict = field(default_factory=dict)  # changes to the tiny config
    dtype: str = "float32"
    quick: bool = False


@dataclass(frozen=True, kw_only=True)
class Family:
    """A family's tiny model and cases. Subclass it where transformers or the published files are unusual."""

    name: str  # `model_type`, and the name of its file
    tiny: dict  # the tiny config, where it differs from COMMON
    quick: bool = False  # `make test` checks its gradient; for one family of each kind of block
    tolerance: float = 1e-5  # of its gradient, relative to each tensor's largest entry
    routed: bool = False  # it has routers
    divides: dict = field(default_factory=lambda: {"tp": 2})  # a layout that divides its attention
    layouts: tuple = ()  # further `parallel` sections to check its gradient under
    variants: tuple = ()  # changes to the tiny config, to check its gradient with
    refused: tuple = ()  # (key, value) of config.json that must be refused by name
    syncs: tuple = ()  # of Sync
    recipes: dict = field(default_factory=dict)  # of Recipe, by the name of the file in configs/
    reply: str = ""  # in its chat format: the thought `hm`, and the call look_up(word="tide")
    carried: tuple = ()  # the prefixes of the published tensors that are not trained

    def values(self, **overrides):
        """The tiny model's config.json."""
        return self.config_json(COMMON | self.tiny | overrides)

    def config_json(self, sizes):
        """The config.json of a model with these sizes, before transformers adds its defaults."""
        return {"model_type": self.name} | sizes

    def hf_config(self, values):
        return AutoConfig.for_model(**copy.deepcopy(values))

    def build(self, config):
        return AutoModelForCausalLM.from_config(config)

    def randomize(self, name, tensor):
        """Move a tensor away from a tidy initial value, which would hide faults."""
        if "norm" in name:
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("bias"):
            tensor.uniform_(-0.2, 0.2)

    def save_config(self, config, folder):
        """Write config.json as it is published."""
        config.save_pretrained(folder)

    def save(self, model, folder):
        """Write model.safetensors, in the published names and forms."""
        model.save_pretrained(folder)

    def load(self, folder):
        return AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )

    def trained(self, tensors):
        return {name: x for name, x in tensors.items() if not name.startswith(self.carried)}

    def published(self, model):
        """A model's trained tensors, as its files hold them."""
        with tempfile.TemporaryDirectory() as folder:
            self.save(model, Path(folder))
            return self.trained(
                {name: x.clone() for name, x in load_file(f"{folder}/model.safetensors").items()}
            )

    def refused_layout(self, parallel):
        """Words of the refusal, if the tiny model cannot take this `parallel` section."""
        return None

    def is_router(self, module):
        return type(module).__name__.lower().endswith("topkrouter")

    def router_outputs(self, outputs):
        """Reorder a router's outputs to (logits, weights, choice). It must be its own inverse."""
        return outputs

    def scores(self, logits):
        """A router's score for each expert, before any bias."""
        return logits.softmax(1)

    def route_weights(self, config, logits, choice):
        """The weights that a router gives to the chosen experts."""
        weights = self.scores(logits).gather(1, choice)
        if getattr(config, "norm_topk_prob", True):
            weights = weights / weights.sum(1, keepdim=True)
        return weights * getattr(config, "routed_scaling_factor", 1.0)


class SigmoidRouted(Family):
    def scores(self, logits):
        return logits.sigmoid()


def edit_config(folder, change):
    """Rewrite a folder's config.json as `change(values)` returns it."""
    file = Path(folder) / "config.json"
    file.write_text(json.dumps(change(json.loads(file.read_text())), indent=2))
