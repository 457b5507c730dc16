"""The bytes that each rank holds and receives, from the shapes of the model's tensors."""

import math
import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from megarl.config.learner import ParallelConfig
from megarl.config.rollout import ServersConfig
from megarl.config.schema import Config
from megarl.inference.sglang_flags import server_ranks
from megarl.learner.prefixes import shares_prefixes
from megarl.models import Architecture, TensorLayout
from megarl.models.blocks.block import FP8_BLOCK
from megarl.models.blocks.sizes import FLOAT32, ServerRanks
from megarl.models.fp8 import Fp8Tensors
from megarl.models.lora import adapted_layers, layer_key
from megarl.models.parallel import is_frozen, stage_ranges
from megarl.planning.activations import activation_bytes, pass_sizes

_WIDTH = {"float32": 4, "bfloat16": 2, "float16": 2}
_FP8 = 1 + FLOAT32 / FP8_BLOCK**2  # a code, and its share of a scale
_EMBEDDING, _HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
_CUBLAS_WORKSPACE = 32 << 20  # Transformer Engine's, on Hopper and later
_INPUT_BYTES = 70  # for each token of a batch: its id, its place, and the columns of `Targets`
_TREE_BYTES = 20  # and on every CP rank, its entries in the `TokenTree`
_PATH_BYTES = (
    64  # with shared prefixes, two indices for each of the up to eight positions that a row computes
)


@dataclass(frozen=True)
class RankMemory:
    """Bytes on one rank of a pipeline stage. All but the activations are counted, not estimated."""

    weights: int
    gradients: int
    optimizer: int
    copies: int  # the reference model, and the base of delta syncs
    activations: int  # all else at a step's peak, with the batch and the libraries' workspaces
    startup: int  # what building the model or resuming needs beyond all that; mostly 0

    @property
    def total(self) -> int:
        return sum(astuple(self))


def learner_memory(config: Config, architecture: Architecture, ranks: int) -> list[RankMemory]:
    """The memory of one rank of each pipeline stage, in a learner of `ranks` ranks."""
    return [_stage_memory(config, architecture, ranks, stage) for stage in range(config.parallel.pp)]


def server_weights(servers: ServersConfig, architecture: Architecture, dtype: str) -> int:
    """The bytes of weights on one server rank, which is also what it receives in a dense `sharded` sync."""
    server, quantised, total = server_ranks(servers), _quantised(servers, architecture), 0.0
    for key, layout in architecture.megatron_tensors.items():
        placed = architecture.block_of(key)
        share = placed.block.server_share(key, server) if placed else 1 / _served_pieces(key, server)
        total += share * (math.prod(layout.shape) * _FP8 if key in quantised else tensor_bytes(layout, dtype))
    return round(total)


def _quantised(servers: ServersConfig, architecture: Architecture) -> set[str]:
    return Fp8Tensors(architecture, server_ranks(servers)).keys if servers.quantization else set()


def _served_pieces(key: str, server: ServerRanks) -> int:
    """The number of pieces into which a server cuts a tensor that is in no block."""
    if key == _EMBEDDING or (key == _HEAD and server.flags.get("enable_dp_lm_head")):
        return server.attention
    return server.tp if key == _HEAD else 1


def sync_bytes(servers: ServersConfig, architecture: Architecture, dtype: str, transport: str) -> int:
    """The bytes that all server ranks together receive in one dense sync."""
    whole = sum(tensor_bytes(layout, dtype) for layout in architecture.megatron_tensors.values())
    each = server_weights(servers, architecture, dtype) if transport == "sharded" else whole
    return each * servers.tp * servers.total


def _stage_memory(config: Config, architecture: Architecture, ranks: int, stage: int) -> RankMemory:
    parallel, width = config.parallel, _WIDTH[config.model.dtype]
    weights = trained = trained_experts = owned = saved_by_fp8 = 0.0
    quantised = _quantised(config.rollout.servers, architecture)
    adapted = dict(adapted_layers(architecture, config.lora))
    # This rank's values in a linear layer's weight, by its shape and its section's name, if it has sections.
    matrices: dict[tuple[tuple[int, ...], str], float] = {}
    for key, layout in _stage_tensors(parallel, architecture, stage):
        if placed := architecture.block_of(key):
            split = placed.block.learner_pieces(key, parallel, config.learner.backend)
        else:
            split = parallel.tp if key in (_EMBEDDING, _HEAD) else 1
        expert = ".experts.experts." in key  # Megatron keeps these in a gradient buffer of their own
        replicas = ranks // parallel.pp // (split if expert else parallel.tp)
        rows = layout.shape[0] + (-layout.shape[0] % split if key in (_EMBEDDING, _HEAD) else 0)
        count = rows * math.prod(layout.shape[1:]) / split
        weights += count * (4 if layout.dtype else width)
        saved_by_fp8 += count * (width - _FP8) * (key in quantised)
        can_train = architecture.is_trained(key)
        if adapter := adapted.pop(layer_key(key), None):
            # One factor is divided with the weight, and the other only as the experts are.
            a, b = adapter.factor_sizes(config.lora.rank)
            divided, other = (a, b) if re.search(r"linear_(fc2|proj)|out_proj", key) else (b, a)
            factors = divided / split + other / (parallel.ep if expert else 1)
            weights, trained, owned = weights + factors * width, trained + factors, owned + factors / replicas
        if (
            can_train
            and not config.lora.rank
            and not is_frozen(layout.parts[0].box.name, config.learner.freeze)
        ):
            trained += count
            trained_experts += count if expert else 0
            owned += count / replicas  # the distributed optimizer divides its state among replicas
            if ".linear_" in key or "_proj." in key:
                section = key.partition(".weight")[2]
                matrices[layout.shape, section] = count * parallel.ep / rows if expert else count
    state = 8 if width == 4 else 12  # Adam's two moments and, in half precision, a master weight
    if config.optimizer.offload:
        state = 0
    copies = weights * _has_reference_copy(config) + (weights - saved_by_fp8) * config.sync.delta
    layers = _stage_layers(parallel, architecture, stage)
    passes = activation_bytes(config, architecture, stage, width)
    activations = passes + _batch_bytes(config, architecture, ranks, layers)
    if config.learner.backend == "transformer_engine":
        # It gives autograd a dummy gradient for each weight, and keeps one of each shape.
        activations += width * sum(matrices.values()) + _workspace_bytes(config, architecture, layers)
    # Megatron copies the dense weights and then the experts into a flat buffer, in the room that Adam and
    # the passes take later. An offloaded optimizer allocates no more than that when it resumes.
    largest_buffer = width * max(trained_experts, trained - trained_experts)
    startup = max(largest_buffer - state * owned - passes, 0)
    return RankMemory(*map(round, (weights, 4 * trained, state * owned, copies, activations, startup)))


def _has_reference_copy(config: Config) -> bool:
    return bool(config.algorithm.kl_coef) and not config.lora.rank


def _stage_layers(parallel: ParallelConfig, architecture: Architecture, stage: int) -> set[int]:
    spans = stage_ranges(parallel, architecture.num_layers)[stage :: parallel.pp]
    return {layer for span in spans for layer in span}


def _stage_tensors(
    parallel: ParallelConfig, architecture: Architecture, stage: int
) -> Iterator[tuple[str, TensorLayout]]:
    """Yield the key and layout of each tensor that a pipeline stage holds."""
    layers, last = _stage_layers(parallel, architecture, stage), stage == parallel.pp - 1
    for key, layout in architecture.megatron_tensors.items():
        if placed := architecture.block_of(key):
            here = placed.layer in layers
        elif key == _EMBEDDING:
            here = stage == 0 or (last and architecture.tied)
        else:
            here = last
        if here:
            yield key, layout


def _batch_bytes(config: Config, architecture: Architecture, ranks: int, layers: set[int]) -> float:
    """The bytes of a rank's part of a step's batch, if each sequence is `max_new_tokens` long."""
    rollout, parallel = config.rollout, config.parallel
    tokens = rollout.prompts_per_step * rollout.group_size * rollout.max_new_tokens
    routers = len(layers.intersection(architecture.moe_layers))
    routes = routers * architecture.top_k * (1 if architecture.num_experts <= 256 else 2)
    tree = _TREE_BYTES + _PATH_BYTES * shares_prefixes(config, architecture)
    each = _INPUT_BYTES + tree * parallel.cp + (routes / parallel.tp if rollout.replay_routes else 0)
    return tokens / (ranks // parallel.pp // parallel.tp) * each


def _workspace_bytes(config: Config, architecture: Architecture, layers: set[int]) -> float:
    """What Megatron and Transformer Engine leave allocated between micro-batches."""
    sizes = pass_sizes(config, architecture, _WIDTH[config.model.dtype])
    kept = sum(block.workspace(sizes) for layer, block in architecture.blocks if layer in layers)
    if architecture.rope and not architecture.latent:  # each chunk keeps the longest sequence's angles
        angles = config.learner.max_tokens_per_microbatch * architecture.rope.dims * FLOAT32
        kept += (config.parallel.vpp or 1) * angles
    routers = len(layers.intersection(architecture.moe_layers))
    models = 1 + _has_reference_copy(config)
    cublas = _CUBLAS_WORKSPACE * (5 if routers else 1)  # the experts' products run on four more streams
    return models * kept + cublas


def tensor_bytes(layout: TensorLayout, dtype: str) -> int:
    """The size of a whole tensor, in the dtype that the run keeps it in."""
    return math.prod(layout.shape) * (4 if layout.dtype else _WIDTH[dtype])
