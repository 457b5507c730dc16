"""Where tokens go: their rows, their padding and their ranks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megarl.config.learner import ParallelConfig
from megarl.errors import MegarlError
from megarl.learner.token_layout import TokenLayout
from tests.learner.cases import prefix_rows


def lay_out(sequences, shared=True, **parallel):
    lengths = np.array([len(each) for each in sequences], np.int32)
    return TokenLayout.of(lengths, prefix_rows(sequences) if shared else None, ParallelConfig(**parallel))


def groups(count, size, prompt, responses):
    """Sequences in depth-first order. `responses` gives each one's length."""
    return [[g] * prompt + [r] * responses() for g in range(count) for r in range(size)]


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), max_size=8).map(sorted),
    st.booleans(),
    st.integers(1, 4),
    st.integers(1, 3),
)
def test_each_token_has_a_row_that_sees_just_its_prefix(sequences, shared, tp, cp):
    layout = lay_out(sequences, shared, tp=tp, cp=cp)
    prefixes = [
        (0 if shared else i, *each[: n + 1]) for i, each in enumerate(sequences) for n in range(len(each))
    ]
    assert (layout.source >= 0).sum() == len(set(prefixes))
    for prefix, row in zip(prefixes, layout.row, strict=True):
        seen = [key for key in range(row + 1) if row < layout.end[key]]
        assert [prefixes[layout.source[key]] for key in seen] == [
            prefix[:n] for n in range(2, len(prefix) + 1)
        ]
        assert layout.position[row] == len(prefix) - 2
        assert layout.paths[layout.first_copy[row] - layout.position[row] :][: len(seen)].tolist() == seen
    (share,) = {len(layout.held_by(rank)) for rank in range(cp)}
    assert share * cp == layout.size > 0 and share % tp == 0
    if shared:  # as the packer costs it
        assert layout.size < max(len(set(prefixes)), 1) + np.lcm(2 * cp if cp > 1 else 1, cp * tp)


def test_context_ranks_zigzag_over_whole_sequences():
    assert lay_out([[0] * 5, [1] * 3], False, cp=2).owner.tolist() == [0, 0, 1, 1, 1, 1, 0, 0, 0, 1, 1, 0]


def test_a_microbatch_with_nothing_to_share_stays_whole_sequences():
    assert not lay_out([[0] * 8, [1] * 3], cp=2).shared
    assert lay_out([[0] * 8, [0] * 3], cp=2).shared


@pytest.mark.parametrize("cp", [2, 4, 8])
@pytest.mark.parametrize(("count", "prompt", "longest"), [(1, 4000, 500), (1, 200, 4000), (3, 1000, 1000)])
def test_context_ranks_have_equal_work_in_a_tree(cp, count, prompt, longest):
    rng = np.random.default_rng(0)
    layout = lay_out(groups(count, 8, prompt, lambda: rng.integers(longest // 10, longest)), cp=cp)
    work = np.bincount(layout.owner, layout.position + 1)
    assert work.max() <= 1.05 * work.mean()


def test_rows_that_are_not_in_depth_first_order_are_refused():
    with pytest.raises(MegarlError, match="depth-first order"):
        lay_out([[0, 0], [1, 0], [0, 1]])
