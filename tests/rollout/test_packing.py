from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.records import BatchLayout, Group, Trajectory
from megarl.rollout.bins import POSITIONS_PER_ROW
from megarl.rollout.packing import GroupSizes, pack, plan_step


def sizes_of(groups):
    return [GroupSizes(lengths, [n - 1 for n in lengths], len(lengths)) for lengths in groups]


def loads(groups, layout):
    """[rank][micro-batch] tokens, of the first update."""
    plans = plan_step(sizes_of(groups), layout)
    return [[sum(groups[g][t] for g, t in places) for places in rank[0].microbatches] for rank in plans]


def group_of(prompt, *responses):
    """A token for each byte. A response's last token is no input, and so takes no row."""
    members = []
    for response in responses:
        tokens = np.frombuffer(prompt + response, np.uint8).astype(np.int32)
        mask = np.arange(len(tokens)) >= len(prompt)
        members.append(Trajectory(tokens, mask, np.float32(0 * tokens), 0 * tokens, None, "", False, 0.0))
    return Group(0, 0, "", members)


def sharing(ranks, max_tokens, **options):
    return BatchLayout(ranks, ((),), max_tokens, share_prefixes=True, **options)


def packed(groups, layout):
    """[rank][micro-batch], of the first update."""
    sizes = [GroupSizes.of(group) for group in groups]
    batches = [
        next(pack(dict(enumerate(groups)), plan, layout, None, 0)) for plan in plan_step(sizes, layout)
    ]
    return [batch.updates[0].microbatches for batch in batches]


def rows_of(groups, layout):
    return [[len(set(m.rows.tolist())) for m in rank] for rank in packed(groups, layout)]


def distinct(count, length):
    """Texts that differ from their first token on."""
    return [bytes([number]) * length for number in range(count)]


def test_sequences_are_balanced_by_tokens():
    assert loads([[8, 7, 6, 5, 4]], BatchLayout(1, ((),), max_tokens=12)) == [[11, 11, 8]]
    assert loads([[9, 1, 1, 1], [3, 3]], BatchLayout(2, ((),), max_tokens=100)) == [[9], [9]]


def test_the_example_at_the_head_of_bins():
    a = group_of(b"pppp", b"11111.", b"2222.", b"333.")
    b = group_of(b"qq", b"11.", b"2.")
    assert rows_of([a, b], sharing(2, max_tokens=12)) == [[12, 0], [8, 5]]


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


def test_a_microbatch_is_costed_by_its_distinct_tokens():
    groups = [group_of(prompt, *distinct(8, 25)) for prompt in distinct(16, 300)]
    assert rows_of(groups, sharing(2, max_tokens=2048)) == [[4 * (300 + 8 * 24)] * 2] * 2


def test_a_group_larger_than_a_microbatch_repeats_its_prompt_as_seldom_as_it_can():
    group = group_of(b"p" * 40, *(bytes([n]) * (n + 1) for n in (45, 30, 28, 20, 14, 12, 10, 9)))
    [rows] = rows_of([group], sharing(1, max_tokens=100))
    assert sum(rows) == 3 * 40 + 168


def test_an_episodes_forks_stay_together_when_their_group_is_split():
    forks = [turn + fork for fork in distinct(3, 6) for turn in distinct(2, 50)]
    assert rows_of([group_of(b"p" * 400, *forks)], sharing(1, max_tokens=480 + 2 * 5)) == [
        [400 + 50 + 15] * 2
    ]


def test_groups_that_begin_alike_are_put_together():
    prompts = [system + question for question in distinct(8, 4) for system in distinct(2, 64)]
    groups = [group_of(prompt, b"1.", b"2.") for prompt in prompts]
    [rows] = rows_of(groups, sharing(1, max_tokens=120))
    assert len(rows) <= 4, "a group takes 70 rows, so by itself each would need a micro-batch"


def test_a_prompt_is_not_counted_as_shared_where_its_routes_differ():
    group = group_of(b"p" * 20, b"1.", b"2.")
    members = [replace(t, routes=np.full((21, 1, 1), n)) for n, t in enumerate(group.trajectories)]
    assert rows_of([group], sharing(1, max_tokens=30)) == [[22]]
    assert rows_of([replace(group, trajectories=members)], sharing(1, max_tokens=30)) == [[21, 21]]


def test_a_group_is_split_rather_than_leave_a_rank_idle():
    groups = [group_of(prompt, *distinct(8, 101)) for prompt in distinct(3, 20)]
    assert [sum(rank) for rank in rows_of(groups, sharing(2, max_tokens=4096))] == [820 + 420] * 2


def test_equal_responses_share_their_rows_but_not_their_room_in_the_head():
    [microbatches] = packed([group_of(b"p", *[b"same" * 5] * 8)], sharing(1, max_tokens=80))
    assert [(m.rows.max() + 1, m.loss_mask.sum()) for m in microbatches] == [(20, 80)] * 2


@pytest.mark.parametrize("share", [False, True])
def test_a_sequence_longer_than_a_microbatch_is_refused(share):
    with pytest.raises(ValueError, match="a sequence of 9 tokens does not fit a micro-batch of 8"):
        plan_step(sizes_of([[9]]), BatchLayout(1, ((),), max_tokens=8, share_prefixes=share))


# Texts of a few long runs, so that they often begin alike, for long enough to have a digest.
TEXTS = st.lists(st.sampled_from([b"a", b"b", b"c" * 9, b"d" * 17]), min_size=1, max_size=3).map(b"".join)


@given(
    texts=st.lists(st.tuples(TEXTS, st.lists(TEXTS, min_size=1, max_size=24)), min_size=1, max_size=5),
    ranks=st.integers(1, 4),
    slack=st.integers(0, 40),
    multiple=st.integers(1, 2),
)
def test_with_sharing_every_sequence_is_packed_once_within_the_limits(texts, ranks, slack, multiple):
    wanted = [prompt + response for prompt, responses in texts for response in responses]
    limit = max(map(len, wanted)) - 1 + slack
    groups = [group_of(prompt, *responses) for prompt, responses in texts]
    by_rank = packed(groups, sharing(ranks, limit, microbatch_multiple=multiple))
    (count,) = set(map(len, by_rank))
    assert count % multiple == 0
    found = []
    for m in (microbatch for rank in by_rank for microbatch in rank):
        assert m.rows.max(initial=-1) < limit
        assert m.loss_mask.sum() <= limit
        assert len(m.tokens) <= POSITIONS_PER_ROW * limit
        for length, end in zip(m.lengths, m.lengths.cumsum(), strict=True):
            found.append(bytes([*m.tokens[end - length : end], m.targets[end - 1]]))
    assert sorted(found) == sorted(wanted)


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
