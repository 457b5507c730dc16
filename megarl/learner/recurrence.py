"""Running a recurrence, such as a delta net's, over a micro-batch's prefix tree.

Unlike attention, a recurrence needs each sequence whole and in order. So context-parallel (CP) ranks trade
their share of the rows for a share of the heads, and a shared prefix is repeated for each of its sequences.
The projections before and after still see each row once.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.ssm.mamba_context_parallel import _all_to_all_cp2hp, _all_to_all_hp2cp
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megarl.learner.inputs import PackedSequences
from megarl.learner.token_tree import TokenTree, int32

# From whole sequences [tokens, 1, columns], and their bounds as in `cu_seqlens`, to [tokens, 1, outputs].
type Mix = Callable[[Tensor, Tensor], Tensor]


def along_sequences(
    mix: Mix, values: Tensor, sections: Sequence[int], packed: PackedSequences, most_tokens: int
) -> Tensor:
    """Apply a causal function to each sequence: from this rank's rows [P / cp, 1, columns] to its outputs.

    The columns are `sections` of these widths, each in the order of the heads. `mix` gets 1 / cp of each,
    and no more than `most_tokens` at a time.
    """
    tree, group = packed.tree, parallel_state.get_context_parallel_group()
    if tree.gathered is not None:
        by_rank = [section.unflatten(-1, (group.size(), -1)) for section in values.split(list(sections), -1)]
        values = _all_to_all_cp2hp(torch.cat(by_rank, -1).flatten(-2), group).index_select(0, tree.gathered)
    output = _over_tree(mix, values, tree, most_tokens) if packed.shared else mix(values, packed.cu_seqlens_q)
    if tree.gathered is not None:
        output = _all_to_all_hp2cp(output.index_select(0, tree.gathered.argsort()), group)
    return output


def _over_tree(mix: Mix, values: Tensor, tree: TokenTree, most_tokens: int) -> Tensor:
    """Mix the tree's paths, a run of them at a time. Each row takes its output from its first copy."""

    def mix_run(values: Tensor, start: int, stop: int, bounds: Tensor) -> Tensor:
        mixed = mix(values.index_select(0, tree.paths[start:stop]), bounds)
        place = tree.first_copy - start  # [P]
        within = place.clamp(0, stop - start - 1)
        return torch.where((place == within)[:, None, None], mixed.index_select(0, within), 0)

    runs = _runs(tuple(tree.path_lengths.tolist()), most_tokens, values.device)
    if len(runs) == 1:
        return mix_run(values, *runs[0])
    # Each run is computed again in the backward pass, or memory would grow with the unshared tokens.
    outputs = (
        checkpoint(mix_run, values, *run, use_reentrant=False, preserve_rng_state=False) for run in runs
    )
    return functools.reduce(torch.add, outputs)


@functools.lru_cache(maxsize=64)  # so that all layers share the bounds, which kernels read back once
def _runs(lengths: tuple[int, ...], most_tokens: int, device: torch.device) -> list[tuple[int, int, Tensor]]:
    """Divide sequences that lie end to end into runs: the first token, the end, and the bounds of each."""
    bounds, first, runs = np.append(0, np.cumsum(lengths)), 0, []
    while first < len(lengths):
        start = int(bounds[first])
        last = max(int(bounds.searchsorted(start + most_tokens, side="right")) - 1, first + 1)
        runs.append((start, int(bounds[last]), int32(bounds[first : last + 1] - start, device)))
        first = last
    return runs
