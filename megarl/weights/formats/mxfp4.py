"""Finding MXFP4 tensors in a folder's headers. It is the form in which gpt-oss's experts are published.

A weight `w` of [experts, in, out] is stored as two tensors of bytes, in groups of 32 along `in`:

    w_blocks   [experts, out, in / 32, 16]   two 4-bit floats (E2M1) in a byte, the first in its low half
    w_scales   [experts, out, in / 32]       each group's power of two, plus 127

DeepSeek-V4 has the same bytes for a matrix [out, in]: `w.weight` is int8 [out, in / 2], beside `w.scale`.
"""

from typing import NamedTuple

from megarl.errors import MegarlError
from megarl.weights.formats.chunks import POWER_OF_TWO, StoredTensor

GROUP = 32  # elements that share a scale
BLOCKS, SCALES = "_blocks", "_scales"


class Mxfp4Tensor(NamedTuple):
    """The two stored tensors of one weight."""

    blocks: StoredTensor
    scales: StoredTensor
    matrix: bool = False  # the weight is one expert's [out, in]

    @property
    def weight(self) -> StoredTensor:
        """The weight that they stand for. Its chunk names their file, but holds other bytes."""
        experts, outputs, groups = self.scales.shape
        shape = (outputs, groups * GROUP) if self.matrix else (experts, groups * GROUP, outputs)
        chunk = self.blocks.chunks[0]._replace(start=(0,) * len(shape), shape=shape)
        return StoredTensor("bfloat16", shape, [chunk])


def take_mxfp4(tensors: dict[str, StoredTensor]) -> dict[str, Mxfp4Tensor]:
    """Replace each pair of blocks and scales in `tensors` by its weight, and return the pairs by its name."""
    pairs = {}
    for name in [key.removesuffix(BLOCKS) for key in tensors if key.endswith(BLOCKS)]:
        blocks, scales = tensors.pop(name + BLOCKS), tensors.pop(name + SCALES, None)
        where = f"{blocks.chunks[0].file}: {name}{BLOCKS}"
        if (blocks.dtype, blocks.shape[3:]) != ("uint8", (GROUP // 2,)):
            raise MegarlError(
                f"{where} is not MXFP4, which is uint8 of the shape [experts, out, in / 32, 16]"
            )
        if scales is None or (scales.dtype, scales.shape) != ("uint8", blocks.shape[:3]):
            raise MegarlError(f"{where} needs {name}{SCALES}, uint8 of the shape {list(blocks.shape[:3])}")
        if name in tensors:
            raise MegarlError(f"{where} and {name} both hold {name}")
        pairs[name] = Mxfp4Tensor(blocks, scales)
        tensors[name] = pairs[name].weight
    return pairs


def take_fp4_matrices(tensors: dict[str, StoredTensor]) -> dict[str, Mxfp4Tensor]:
    """The same for DeepSeek-V4's form."""
    pairs = {}
    for name, codes in list(tensors.items()):
        if codes.dtype == "int8" and (scales := tensors.pop(name.removesuffix("weight") + "scale", None)):
            shape = (*codes.shape[:-1], 2 * codes.shape[-1] / GROUP)
            if len(shape) != 2 or (scales.dtype, scales.shape) != (POWER_OF_TWO, shape):
                raise MegarlError(
                    f"{codes.chunks[0].file}: {name} is not FP4 with an E8M0 scale for each {GROUP}"
                )
            blocks = codes._replace(dtype="uint8", shape=(1, *scales.shape, GROUP // 2))
            pairs[name] = Mxfp4Tensor(blocks, scales._replace(dtype="uint8", shape=(1, *scales.shape)), True)
            tensors[name] = pairs[name].weight
    return pairs
