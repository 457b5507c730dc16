"""Layouts other than rows of plain matrices: transposed tensors, sections, and single experts of a stack."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from megarl.models.boxes import Box
from megarl.models.tensors import one_expert, sections, transposed


def assert_any_region_is_cut_right(data, layout, held, stored):
    """`held` is the tensor that `layout` describes, and `stored` the Hugging Face tensor in it."""
    assert layout.shape == held.shape
    start = [data.draw(st.integers(0, n - 1)) for n in held.shape]
    spans = zip(start, held.shape, strict=True)
    view = held[tuple(slice(at, data.draw(st.integers(at + 1, n))) for at, n in spans)]
    shards = layout.cut(start, view.squeeze(0))
    assert sum(box.numel for box, _ in shards) == view.numel()
    for box, part in shards:
        assert part.equal(stored[box.within(Box.whole("w", stored.shape))])
        assert part.untyped_storage().data_ptr() == held.untyped_storage().data_ptr()


@given(st.data())
def test_a_transposed_stack(data):
    stored = torch.randn(3, 4, 6)
    assert_any_region_is_cut_right(data, transposed("w", 3, 6, 4), stored.mT.contiguous(), stored)


@given(st.data())
def test_sections_that_take_turns(data):
    stored = torch.randn(12, 1, 3)
    layouts = sections("key", "w", {"a": 4, "b": 8}, 1, 3, groups=2)
    assert list(layouts) == ["key.a", "key.b"]
    assert_any_region_is_cut_right(data, layouts["key.a"], stored[[0, 1, 6, 7]], stored)
    assert_any_region_is_cut_right(data, layouts["key.b"], stored[[2, 3, 4, 5, 8, 9, 10, 11]], stored)


@given(st.data())
def test_one_experts_matrix(data):
    stored = torch.randn(3, 8, 5)
    assert_any_region_is_cut_right(data, one_expert("w", 2, 4, 4, 5), stored[2, 4:].clone(), stored)
