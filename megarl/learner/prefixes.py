"""Computing the tokens that a micro-batch's sequences begin with in common only once.

Causal layers give a token the same values in every sequence that has the same tokens and routes up to it.
Attention still sees whole sequences, since its tiles are gathered by index. The gradients add up there.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from megarl.learner.inputs import Inputs, packing


def share_prefixes(inputs: Inputs) -> Inputs:
    """The same micro-batch with one row for each distinct prefix. This rank must hold all of it."""
    row, tiling, device = inputs.row, inputs.row.tiling, inputs.tokens.device
    assert tiling is not None
    sequence = row.sequence.cpu().numpy()
    positions = np.arange(len(sequence)) - np.searchsorted(sequence, sequence)
    marks = torch.cat([inputs.tokens.T.long(), *(each.long() for each in (row.routes or {}).values())], 1)
    known: dict[tuple[int, bytes], int] = {}
    numbers: list[int] = []  # for each place, its new row
    for position, mark in zip(positions, marks.cpu().numpy(), strict=True):
        numbers.append(known.setdefault((numbers[-1] if position else -1, mark.tobytes()), len(known)))
    new = torch.tensor(numbers, device=device)
    kept = torch.from_numpy(np.unique(numbers, return_index=True)[1]).to(device)
    tiling = replace(
        tiling,
        query_rows=new[tiling.query_rows],
        key_rows=new[tiling.key_rows],
        output_rows=tiling.output_rows[kept],
    )
    row = replace(
        row,
        **packing(np.array([len(known)]), device),  # to Megatron's RoPE it is one sequence
        positions=torch.from_numpy(positions).to(device)[kept],
        tiling=tiling,
        routes=row.routes and {layer: routes[kept] for layer, routes in row.routes.items()},
        sequence=row.sequence[kept],
        real=row.real[kept],
    )
    return Inputs(inputs.tokens[:, kept], row, replace(inputs.targets, rows=new[inputs.targets.rows]))


def rotate_by_position(decoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A hook before the layers, which gives each row the angles of its place in its own sequence."""
    return args, kwargs | {"rotary_pos_emb": kwargs["rotary_pos_emb"][kwargs["packed_seq_params"].positions]}
