"""How token losses add up to an update's loss, under verl's names."""

import torch
from torch import Tensor

from megarl.config.learner import Aggregation


def denominators(
    mode: Aggregation, lengths: Tensor, tokens: int, episodes: int, max_new_tokens: int
) -> Tensor:
    """What each token's loss is divided by, as int64 [R].

    `lengths` [R] counts the loss tokens of each token's episode. `tokens` and `episodes` count what
    carries loss in the whole update, so the result depends on neither micro-batches nor ranks.
    """
    match mode:
        case "token-mean":
            return torch.full_like(lengths, tokens)
        case "seq-mean-token-mean":
            return lengths * episodes
        case "seq-mean-token-sum":
            return torch.full_like(lengths, episodes)
        case "seq-mean-token-sum-norm":
            return torch.full_like(lengths, episodes * max_new_tokens)
