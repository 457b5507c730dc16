"""Reading pieces of quantised tensors, block-wise FP8 and MXFP4, as the values that they stand for."""

import math

import torch

from megarl.models.boxes import Box
from megarl.weights.elements import map_elements
from megarl.weights.formats.chunks import StoredTensor
from megarl.weights.formats.mxfp4 import GROUP, Mxfp4Tensor

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a code's low three bits; the fourth is the sign


def fp8_factors(
    tensor: StoredTensor, scales: StoredTensor, block: tuple[int, ...], place: torch.Tensor
) -> torch.Tensor:
    """The scale of each element of `place`, a meta view of an FP8 matrix or of a stack of experts."""
    *_, height, width = tensor.shape
    factors = _read(scales).float().view(-1, *scales.shape[-2:])
    matrix, rest = divmod(int(place.storage_offset()), height * width)
    row, column = divmod(rest, width)
    rows = torch.arange(row, row + place.shape[-2]) // block[0]
    columns = torch.arange(column, column + place.shape[-1]) // block[1]
    matrices = factors[matrix : matrix + math.prod(place.shape[:-2])]
    return matrices[:, rows][:, :, columns].view(place.shape)


def read_mxfp4(tensor: Mxfp4Tensor, box: Box) -> torch.Tensor:
    """A box of an MXFP4 weight, [experts, in, out], in bfloat16."""
    if tensor.matrix:
        stacked = Box(box.name, (0, *box.start[::-1]), (1, *box.shape[::-1]))
        return read_mxfp4(tensor._replace(matrix=False), stacked)[0].T
    experts, inputs, outputs = (slice(at, at + n) for at, n in zip(box.start, box.shape, strict=True))
    groups = slice(inputs.start // GROUP, math.ceil(inputs.stop / GROUP))
    blocks, scales = (_read(stored, experts, outputs, groups) for stored in tensor[:2])
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)  # [experts, out, groups, 32]
    magnitudes = torch.tensor(_E2M1, dtype=torch.bfloat16)
    values = torch.cat([magnitudes, -magnitudes])[codes.int()]
    torch.ldexp(values, scales[..., None].int() - 127, out=values)
    return values.flatten(-2).narrow(-1, inputs.start % GROUP, box.shape[1]).mT


def _read(tensor: StoredTensor, *index: slice) -> torch.Tensor:
    """Map a tensor of a safetensors file, or the part of it that `index` selects."""
    place = torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype), device="meta")[index]
    return map_elements(tensor.chunks[0].file, tensor.chunks[0].offset, place)
