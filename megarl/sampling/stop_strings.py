"""Stop strings. Servers see only token ids, so a response is generated in stretches and searched here.

A response ends with the token that completes the string, whole, even if that token has more text after it.
So every trained token is one that was sampled.
"""

import bisect
from collections.abc import Sequence

from megarl.data.tokenizer import Tokenizer

_SHORTEST_STRETCH, _LONGEST_STRETCH = 16, 256


def next_stretch(sampled: int) -> int:
    """How many more tokens to ask for: few at first, since what follows a stop string is wasted."""
    return min(max(sampled // 2, _SHORTEST_STRETCH), _LONGEST_STRETCH)


def tokens_until(stop: Sequence[str], tokens: list[int], searched: int, tokenizer: Tokenizer) -> int:
    """The fewest tokens whose text has a stop string, or 0. The first `searched` are known to have none."""
    first = max(searched - max(len(string.encode()) for string in stop) - 1, 0)  # a token has a byte at least

    def has_one(count: int) -> bool:
        text = tokenizer.decode(tokens[first:count], keep_special=True)
        return any(string in text for string in stop)

    return bisect.bisect_left(range(len(tokens)), True, searched, key=has_one) if has_one(len(tokens)) else 0
