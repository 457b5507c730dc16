"""One description of a model, in the same terms for every family."""

import re
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

from megarl.models.blocks.block import Block
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.streams import Streams
from megarl.models.rope import Rope
from megarl.models.serving import ReplyFormat, Serving
from megarl.models.tensors import TensorLayout, whole


@dataclass(frozen=True)
class ModelNames:
    """What the published checkpoints call the tensors outside the blocks."""

    root: str = "model."  # comes before `layers.N.`
    embedding: str = "model.embed_tokens.weight"
    final_norm: str = "model.norm.weight"
    head: str = "lm_head.weight"
    loaded_root: str | None = None  # what transformers renames `root` to as it loads, if it does
    served: tuple[tuple[str, str], ...] = ()  # what SGLang replaces in the names of norms and routers

    def in_sglang(self, name: str) -> str:
        """A norm or a router as SGLang names its parameter."""
        for old, new in self.served:
            name = name.replace(old, new)
        return name.replace(self.root, "model.", 1)

    def in_transformers(self, name: str) -> str:
        """A layer's tensor as a model of transformers names it."""
        return (self.loaded_root or self.root) + name.removeprefix(self.root)

    def layer(self, number: int) -> str:
        """The prefix of a layer's tensors."""
        return f"{self.root}layers.{number}."

    def layer_of(self, name: str) -> int | None:
        """The number of the layer that a tensor belongs to, or None."""
        match = re.match(rf"{re.escape(self.root)}layers\.(\d+)\.", name)
        return int(match[1]) if match else None


class PlacedBlock(NamedTuple):
    """A block, and the layer that it is in."""

    layer: int
    block: Block


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A decoder-only model's sizes and blocks, and the tables of its tensors that follow from them.

    A family's `read` builds one from `config.json`. The learner, weight sync, export and the memory plan all
    work from it, so they need no code for each family.
    """

    family: str  # `model_type` in config.json
    vocab_size: int
    max_positions: int
    hidden_size: int
    norm_eps: float
    tied: bool  # the embedding is also the LM head's weight
    pad_token: int | None  # as in transformers, its embedding gets no gradient from being looked up
    rope: Rope | None  # None: attention is given no positions
    layers: tuple[tuple[Block, ...], ...]  # each layer's blocks: mostly attention, and then an MLP
    streams: Streams | None = None  # None: the residual is one stream, with no hyper-connections
    names: ModelNames = field(default_factory=ModelNames)
    mtp_layers: int = 0  # for multi-token prediction, numbered on from the last layer; not trained
    carried: tuple[str, ...] = ()  # shell patterns for further tensors that are not trained, but exported
    zero_centred_norms: bool = False  # a norm multiplies by 1 + its weight
    embedding_scale: float = 1.0  # a factor on the embedding's output
    residual_scale: float = 1.0  # a factor on each block's output, before it joins the residual stream
    logit_scale: float = 1.0  # a factor on the logits
    serving: Serving = field(default_factory=Serving, hash=False)
    replies: ReplyFormat = field(default_factory=ReplyFormat)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def blocks(self) -> list[PlacedBlock]:
        """All blocks in order. Megatron's `HybridModel` calls each a layer, and numbers them as here."""
        return [PlacedBlock(number, block) for number, layer in enumerate(self.layers) for block in layer]

    @cached_property
    def distinct_blocks(self) -> list[Block]:
        """Each block once, however many layers have it."""
        return list(dict.fromkeys(block for _, block in self.blocks))

    @property
    def latent(self) -> bool:
        """Whether Megatron and SGLang treat it as a model with latent attention."""
        return any(block.latent for block in self.distinct_blocks)

    @cached_property
    def moe_layers(self) -> tuple[int, ...]:
        """The numbers of the layers whose router chooses the experts."""
        return tuple(number for number, block in self.blocks if isinstance(block, Experts) and block.chooses)

    @property
    def experts(self) -> Experts | None:
        """The first block of experts. All have the same number of experts, and top-k."""
        return next((block for block in self.distinct_blocks if isinstance(block, Experts)), None)

    @property
    def num_experts(self) -> int:
        return self.experts.count if self.experts else 0

    @property
    def top_k(self) -> int:
        return self.experts.top_k if self.experts else 0

    @cached_property
    def megatron_tensors(self) -> dict[str, TensorLayout]:
        """The layout of every weight and persistent buffer, by its key in Megatron's sharded state dict."""
        table = (self.vocab_size, self.hidden_size)
        tensors = {"embedding.word_embeddings.weight": whole(self.names.embedding, *table)}
        for index, (number, block) in enumerate(self.blocks):
            own = block.tensors(self.names.layer(number), self.hidden_size)
            tensors |= {f"decoder.layers.{index}.{key}": layout for key, layout in own.items()}
        tensors |= self.streams.head(self.hidden_size) if self.streams else {}
        tensors["decoder.final_norm.weight"] = whole(self.names.final_norm, self.hidden_size)
        if not self.tied:
            tensors["output_layer.weight"] = whole(self.names.head, *table)
        return tensors

    def block_of(self, key: str) -> PlacedBlock | None:
        """The block that holds one of `megatron_tensors`; None for the embedding, final norm and head."""
        return self.blocks[int(key.split(".")[2])] if key.startswith("decoder.layers.") else None

    def is_trained(self, key: str) -> bool:
        """Whether one of `megatron_tensors` can have a gradient at all."""
        return (placed := self.block_of(key)) is None or placed.block.is_trained(key)

    @cached_property
    def own_dtypes(self) -> dict[str, str]:
        """By published name, the types of the tensors that do not follow the model's dtype."""
        layouts = self.megatron_tensors.values()
        return {part.box.name: each.dtype for each in layouts if each.dtype for part in each.parts}

    @cached_property
    def hf_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every weight, by its name in the published checkpoints. Boxes use these names."""
        ends: dict[str, tuple[int, ...]] = {}
        for box in (part.box for layout in self.megatron_tensors.values() for part in layout.parts):
            end = tuple(map(sum, zip(box.start, box.shape, strict=True)))
            ends[box.name] = max(end, ends.get(box.name, end))
        return ends

    @cached_property
    def spellings(self) -> dict[str, TensorLayout]:
        """The layouts of tensors that a safetensors file may hold under transformers 5's names instead.

        That version fuses a layer's experts into two tensors, and renames some families' routers.
        """
        return {
            name: layout
            for number, block in self.blocks
            for name, layout in block.spellings(self.names.layer(number), self.hidden_size).items()
            if name not in self.hf_shapes
        }

    def carries(self, name: str) -> bool:
        """Whether a checkpoint's tensor is not trained, and goes into an export as it is."""
        layer = self.names.layer_of(name)
        predicts_further = layer is not None and 0 <= layer - self.num_layers < self.mtp_layers
        return predicts_further or any(fnmatchcase(name, pattern) for pattern in self.carried)

    def ignored(self, name: str) -> bool:
        """Whether a checkpoint's tensor is one that we know of, and neither load nor train."""
        is_copy = self.tied and name == self.names.head
        return self.carries(name) or is_copy or name.endswith("rotary_emb.inv_freq")

    def __getstate__(self) -> dict[str, Any]:
        # The tables are megabytes for a large model, and quicker to rebuild than to send.
        return {each.name: getattr(self, each.name) for each in fields(self)}
