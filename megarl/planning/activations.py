"""The bytes that a learner rank's forward and backward passes hold at their peak.

Each term, here and in a block's `footprint`, is a tensor that Megatron or Transformer Engine keeps alive,
for full micro-batches and evenly loaded experts. docs/rehearsal.md compares the sum with a trace of the real
code.
"""

from collections.abc import Sequence
from itertools import accumulate, batched

from megarl.config.schema import Config
from megarl.learner.prefixes import shares_prefixes
from megarl.models import Architecture
from megarl.models.blocks.sizes import FLOAT32, Footprint, PassSizes
from megarl.models.parallel import stage_ranges

# As in megarl_kernels/head.py: the tokens whose logits exist at a time, twice as many for a narrow shard.
_HEAD_CHUNK_ROWS, _NARROW_SHARD = 2048, 65536


def pass_sizes(config: Config, architecture: Architecture, width: int) -> PassSizes:
    """The sizes of this job's full micro-batch. `width` is the bytes in one value of `model.dtype`."""
    return PassSizes(config, architecture.hidden_size, width, shares_prefixes(config, architecture))


def activation_bytes(config: Config, architecture: Architecture, stage: int, width: int) -> float:
    """The peak on one rank of a pipeline stage. `width` is the bytes in one value of `model.dtype`."""
    parallel, sizes = config.parallel, pass_sizes(config, architecture, width)
    spans = stage_ranges(parallel, architecture.num_layers)[stage :: parallel.pp]
    chunks = [_chunk(architecture, layers, sizes) for layers in spans]
    # The gradient on its way down through the layers. A pipeline's schedule also holds the gradient that
    # it received, the one that it last sent, and the next input.
    hidden_states = 4 if parallel.pp > 1 else 1
    in_flight = _most_in_flight([chunk.kept for chunk in chunks], parallel.pp, stage)
    return in_flight + max(chunk.transient for chunk in chunks) + hidden_states * sizes.hidden


def _most_in_flight(kept: list[float], stages: int, stage: int) -> float:
    """The most that a rank keeps under Megatron's 1F1B schedule, given what each of its chunks keeps."""
    chunks, later = len(kept), stages - stage - 1
    warm_up = later if chunks == 1 else 2 * later + (chunks - 1) * stages
    # The interleaved schedule takes `stages` micro-batches through a chunk before it turns to the next.
    turns = [index // stages % chunks for index in range(warm_up + stages * chunks)]
    forward = list(accumulate(kept[turn] for turn in turns))
    backward = accumulate((kept[-1 - turn] for turn in turns), initial=0.0)
    return max(added - freed for added, freed in zip(forward[warm_up:], backward, strict=False))


def _in_sequence(parts: Sequence[Footprint]) -> Footprint:
    """The footprint of parts that run one after another.

    While one runs, in either direction, only it and those before it keep anything.
    """
    kept = list(accumulate(part.kept for part in parts))
    peak = max(so_far + part.transient for so_far, part in zip(kept, parts, strict=True))
    return Footprint(kept[-1], peak - kept[-1])


def _blocks_per_checkpoint(megatron: dict[str, object], recompute: bool) -> int | None:
    """How many blocks, attention and the MLP being one each, are recomputed from one kept input.

    Megatron's selective and partial recomputation count as none, which errs on the safe side.
    """
    granularity = megatron.get("recompute_granularity", "full" if recompute else None)
    whole = granularity == "full" and megatron.get("recompute_method", "uniform") == "uniform"
    blocks = megatron.get("recompute_num_layers", 2)
    return blocks if whole and isinstance(blocks, int) and blocks > 0 else None


def _chunk(architecture: Architecture, layers: range, sizes: PassSizes) -> Footprint:
    """The footprint of consecutive layers, with the embedding or head if they begin or end the model."""
    config = sizes.config
    vocabulary = architecture.vocab_size / config.parallel.tp
    table = vocabulary * architecture.hidden_size * sizes.width
    blocks = [block.footprint(sizes) for layer in layers for block in architecture.layers[layer]]
    if size := _blocks_per_checkpoint(config.megatron, config.learner.recompute):
        # Of recomputed blocks only the input is kept, and the rest is transient.
        groups = map(_in_sequence, batched(blocks, size))
        blocks = [Footprint(sizes.hidden, each.kept + each.transient - sizes.hidden) for each in groups]
    if sizes.shared and architecture.rope and not architecture.latent:  # the angles of the tree's rows
        blocks.insert(
            0, Footprint(config.learner.max_tokens_per_microbatch * architecture.rope.dims * FLOAT32, 0)
        )
    if layers.start == 0:  # the embedding's gradient is dense before it is added to the buffer
        blocks.insert(0, Footprint(0, table + sizes.gathered))
    if layers.stop == architecture.num_layers:
        blocks.append(_head(vocabulary, table, sizes))
    return _in_sequence(blocks)


def _head(vocabulary: float, table: float, sizes: PassSizes) -> Footprint:
    """The final norm and the fused head, if every token carries loss. `table` is its weight's bytes."""
    hidden_grad = sizes.gathered / sizes.width * FLOAT32  # formed in the forward pass
    # A chunk's logits in float32, and their gradient in the model's type.
    doubled = sizes.config.run.device == "cuda" and vocabulary <= _NARROW_SHARD
    logits = min(sizes.tokens, _HEAD_CHUNK_ROWS * (1 + doubled)) * vocabulary * (FLOAT32 + sizes.width)
    # An overlapped reduction is told of the head's gradient by a dummy of the weight's size.
    dummy = table if sizes.config.learner.overlap_grad_reduce else 0
    return Footprint(sizes.hidden + hidden_grad, sizes.hidden + sizes.gathered + max(logits, dummy))
