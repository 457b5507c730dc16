"""The tracer, on loaders that do what SGLang's do on hardware that the other tests lack."""

import pytest
import torch

from megarl.models.boxes import Box
from megarl.weights.formats.safetensors import TensorSpec
from megarl.weights.sync.tracing import trace

SHAPES = {"a": (4, 6), "b": (2, 4, 6)}
MOVES = {
    "narrow": lambda a, b: a.narrow(1, 2, 3),
    "chunk": lambda a, b: a.chunk(2)[1].clone(),
    "select": lambda a, b: b[1, :, -2:],
    "unbind": lambda a, b: b.unbind(1)[2].t(),
    "transpose": lambda a, b: b.transpose(0, 2)[1:].contiguous(),
    "cat": lambda a, b: torch.cat([a[1:], b[0]]).split([2, 5])[1],
}


class Model(torch.nn.Module):
    def __init__(self, shape, load):
        super().__init__()
        self.weight, self.load = torch.nn.Parameter(torch.zeros(shape), requires_grad=False), load

    def load_weights(self, weights):
        self.load(self, *(tensor for _, tensor in weights))


def traced(shape, load):
    return trace(Model(shape, load), [TensorSpec(name, "float32", size) for name, size in SHAPES.items()])


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_boxes_land_where_the_loader_itself_puts_them(move):
    tensors = {"a": torch.arange(24.0).view(4, 6), "b": torch.arange(100, 148.0).view(2, 4, 6)}
    expected = move(*tensors.values())
    result = traced(expected.shape, lambda model, a, b: model.weight.data.copy_(move(a, b)))
    found = torch.full(expected.shape, torch.nan)
    for box, _, offset, stride in result.needs:
        source = tensors[box.name][box.within(Box.whole(box.name, SHAPES[box.name]))]
        found.as_strided(box.shape, stride, offset).copy_(source)
    assert torch.equal(found, expected)
    assert (result.derived, result.uncovered) == ([], [])


def test_a_tensor_that_the_loader_computes_with_is_needed_whole_and_replayed():
    result = traced((2, 6), lambda model, a, b: model.weight.data.copy_((a + 1)[:2]))
    assert [(need.box, need.parameter) for need in result.needs] == [(Box.whole("a", (4, 6)), None)]
    assert (result.derived, result.uncovered) == (["a"], [])


def test_a_tensor_from_whose_parameter_something_is_derived_is_replayed():
    def load(model, a, b):
        model.weight.data.copy_(a[:2])
        model.derived = model.weight.T.contiguous()

    result = traced((2, 6), load)
    assert ([need.box for need in result.needs], result.derived) == ([Box("a", (0, 0), (2, 6))], ["a"])


TRANSFORMS = {
    "copied back": lambda weight: weight.data.copy_(-weight.exp()),
    "in place": lambda weight: weight.data.add_(1),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_tensor_whose_parameter_is_transformed_is_kept_apart_for_deltas(transform):
    result = traced((2, 6), lambda model, a, b: transform(model.weight.data.copy_(a[:2])))
    assert [(need.box, need.parameter) for need in result.needs] == [(Box.whole("a", (4, 6)), None)]
    assert (result.derived, result.uncovered) == (["a"], [])


def test_parameters_that_view_one_buffer_are_told_apart():
    def load(model, a, b):
        model.weight.data.copy_(a)
        model.second.data[:1].copy_(b[0, :1])

    model, fused = Model((4, 6), load), torch.zeros(6, 6)
    model.weight.data, model.second = fused[:4], torch.nn.Parameter(fused[4:], requires_grad=False)
    result = trace(model, [TensorSpec(name, "float32", size) for name, size in SHAPES.items()])
    assert [(need.parameter, need.offset) for need in result.needs] == [("weight", 0), ("second", 0)]
    assert result.uncovered == ["second"]


def test_a_partly_written_parameter_is_uncovered_unless_the_rest_is_padding():
    def padded(model, a, b):
        model.weight.data[:4].copy_(a)
        model.weight.data[4:].zero_()

    assert traced((5, 6), lambda model, a, b: model.weight.data[:4].copy_(a)).uncovered == ["weight"]
    assert traced((5, 6), padded).uncovered == []
