"""A `TokenLayout` on the device, for the layers that mix tokens. Without sharing, no tree has a branch.

A layer holds the rows `held`. One that needs whole sequences, as a recurrence does, runs as:

    sequences = tree.all_gather(x)[tree.paths]        # end to end, of `tree.path_lengths`
    y = mix(sequences)[tree.first_copy[tree.held]]
"""

from dataclasses import dataclass

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from megarl.learner.token_layout import Indices, TokenLayout


@dataclass(frozen=True)
class TokenTree:
    """The P rows of all context-parallel (CP) ranks, numbered as in `TokenLayout`. Tensors are int32."""

    held: Tensor  # [P / cp], this rank's rows
    position: Tensor  # [P], each row's position in its sequences
    end: Tensor  # [P], the row after each row's last descendant
    paths: Tensor  # the rows of each sequence, end to end, with its padding
    path_lengths: Indices  # [sequences], on the host
    first_copy: Tensor  # [P], where each row first occurs in `paths`
    gathered: Tensor | None  # [P], where an all-gather over the CP ranks puts each row; None without CP

    @classmethod
    def of(cls, layout: TokenLayout, cp_rank: int, device: torch.device) -> "TokenTree":
        # An all-gather lists rank 0's rows, then rank 1's, and so on.
        gathered = layout.owner.argsort(kind="stable").argsort() if layout.cp > 1 else None
        return cls(
            held=int32(layout.held_by(cp_rank), device),
            position=int32(layout.position, device),
            end=int32(layout.end, device),
            paths=int32(layout.paths, device),
            path_lengths=layout.path_lengths,
            first_copy=int32(layout.first_copy, device),
            gathered=None if gathered is None else int32(gathered, device),
        )

    def all_gather(self, values: Tensor) -> Tensor:
        """From this rank's rows [P / cp, ...] to all, in order: [P, ...]. Gradients are summed over ranks."""
        if self.gathered is None:
            return values
        group = parallel_state.get_context_parallel_group()
        return gather_from_sequence_parallel_region(values, group=group).index_select(0, self.gathered)

    def sees(self, queries: Tensor, keys: Tensor, window: int | None = None) -> Tensor:
        """The causal mask [Q, K] between rows: whether a key is the query or one of its ancestors.

        With a `window`, a query sees only so many positions, counting its own.
        """
        visible = (keys <= queries[:, None]) & (queries[:, None] < self.end[keys])
        if window is not None:
            visible &= self.position[queries, None] - self.position[keys] < window
        return visible


def int32(indices: Indices, device: torch.device) -> Tensor:
    return torch.from_numpy(indices.astype(np.int32)).to(device)
