import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megarl.rollout.prefix_tree import PrefixTree


def test_the_example_at_the_head_of_the_module():
    tree = PrefixTree.of([np.frombuffer(text, np.uint8) for text in (b"pqd", b"pqab", b"pqac")])
    assert (tree.order, tree.shared) == ([1, 2, 0], [0, 3, 2])
    assert tree.rows().tolist() == [0, 1, 2, 3, 0, 1, 2, 4, 0, 1, 5]


# A position is a token, and an expert in the last of two layers.
POSITIONS = st.tuples(st.integers(0, 1), st.sampled_from([0, 0, 0, 1]))


@given(sequences=st.lists(st.lists(POSITIONS, min_size=1, max_size=5), max_size=7), replay=st.booleans())
def test_positions_share_a_row_exactly_if_all_up_to_them_agrees(sequences, replay):
    tokens = [np.array([token for token, _ in each]) for each in sequences]
    routes = [np.array([[[2, 3], [2, expert]] for _, expert in each]) for each in sequences]
    tree = PrefixTree.of(tokens, routes if replay else None)
    assert sorted(tree.order) == list(range(len(sequences)))
    marks = [sequences[i] if replay else tokens[i].tolist() for i in tree.order]
    numbers = {}
    rows = [
        numbers.setdefault(tuple(each[: n + 1]), len(numbers)) for each in marks for n in range(len(each))
    ]
    assert tree.rows().tolist() == rows
    assert list(numbers) == sorted(numbers), "depth first"
