import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megarl.records import BatchLayout, Group, Trajectory
from megarl.rollout.packing import GroupSizes, pack, plan_step


def sizes_of(groups):
    return [GroupSizes(lengths, [n - 1 for n in lengths], len(lengths)) for lengths in groups]


def loads(groups, layout):
    """[rank][micro-batch] tokens, of the first update."""
    plans = plan_step(sizes_of(groups), layout)
    return [[sum(groups[g][t] for g, t in places) for places in rank[0].microbatches] for rank in plans]


def test_sequences_are_balanced_by_tokens():
    assert loads([[8, 7, 6, 5, 4]], BatchLayout(1, ((),), max_tokens=12)) == [[11, 11, 8]]
    assert loads([[9, 1, 1, 1], [3, 3]], BatchLayout(2, ((),), max_tokens=100)) == [[9], [9]]


def test_the_example_at_the_head_of_the_module():
    lengths = [9, 7, 6, 5, 4, 3]
    plans = plan_step(sizes_of([lengths]), BatchLayout(2, ((),), max_tokens=12))
    dealt = [[[lengths[t] for _, t in places] for places in rank[0].microbatches] for rank in plans]
    assert dealt == [[[9], [7]], [[6, 3], [5, 4]]]


def test_a_rank_with_no_work_still_has_a_microbatch():
    assert loads([[5]], BatchLayout(2, ((),), max_tokens=8)) == [[5], [0]]


@given(
    groups=st.lists(st.lists(st.integers(1, 24), min_size=1, max_size=5), min_size=2, max_size=9),
    layout=st.builds(
        BatchLayout,
        data_ranks=st.integers(1, 4),
        stage_layers=st.just(((),)),
        max_tokens=st.integers(24, 60),
        sequence_multiple=st.sampled_from([1, 4]),
        microbatch_multiple=st.integers(1, 3),
        updates=st.integers(1, 2),
    ),
)
def test_every_sequence_is_placed_once_within_the_limits(groups, layout):
    placed = []
    for update in zip(*plan_step(sizes_of(groups), layout), strict=True):
        (count,) = {len(rank.microbatches) for rank in update}
        assert count % layout.microbatch_multiple == 0
        microbatches = [[groups[g][t] for g, t in places] for rank in update for places in rank.microbatches]
        assert all(
            sum(n + -n % layout.sequence_multiple for n in m) <= layout.max_tokens for m in microbatches
        )
        lengths = [n for microbatch in microbatches for n in microbatch]
        counts = sum(lengths), sum(lengths) - len(lengths), len(lengths)
        assert {(rank.tokens, rank.loss_tokens, rank.episodes) for rank in update} == {counts}
        placed += [place for rank in update for places in rank.microbatches for place in places]
    assert sorted(placed) == [(g, t) for g, lengths in enumerate(groups) for t in range(len(lengths))]


def trajectory(first, length):
    """All that is about a token is a function of its id."""
    tokens = np.arange(first, first + length, dtype=np.int32)
    mask = np.arange(length) >= 2
    routes = (tokens[:-1, None, None] + 100 * np.arange(3)[:, None] + np.arange(2)).astype(np.uint16)
    return Trajectory(
        tokens, mask, np.float32(-tokens * mask), tokens % 3 * mask, routes, "", False, 0.0, first
    )


def test_packing_keeps_every_array_with_its_token_and_only_the_stages_routes():
    groups = {
        0: Group(0, 0, "", [trajectory(10, 4), trajectory(20, 7)]),
        1: Group(1, 0, "", [trajectory(30, 3)]),
    }
    layout = BatchLayout(1, ((0,), (1, 2)), max_tokens=20, microbatch_multiple=4)
    [plans] = plan_step(sizes_of([[3, 6], [2]]), layout)
    _, batch = pack(groups, plans, layout, top_k=2, version=5)
    [update] = batch.updates
    assert [m.lengths.tolist() for m in update.microbatches] == [[6], [3], [2], []]
    for m in update.microbatches:
        assert (m.targets == m.tokens + 1).all()
        assert (m.loss_mask == (m.targets % 10 >= 2)).all()
        assert (m.logprobs == -m.targets * m.loss_mask).all()
        assert (m.advantages == m.targets // 10 * 10 * m.loss_mask).all()
        assert (m.staleness == (5 - m.targets % 3) * m.loss_mask).all()
        assert np.array_equal(m.routes, m.tokens[:, None, None] + np.array([[100, 101], [200, 201]]))
    assert update.microbatches[0].routes.dtype == np.uint16
