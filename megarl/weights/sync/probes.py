"""Probes: a few dequantised weights that the learner and an FP8 server compare after each sync.

Checksums prove that codes and scales arrived, but not that they belong together, and a wrong scale hides in
FP8's own logprob gap. The two may come from different ranks, so probes are taken at such places first.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from megarl.cluster.peers import Peers
from megarl.models.blocks.block import FP8_BLOCK
from megarl.models.boxes import Box, Shard
from megarl.models.fp8 import scale_name
from megarl.weights.quantise import Fp8Shard, blocks_of

_FROM_A_RANK, _IN_ALL = 16, 64


class Probe(NamedTuple):
    """A part of one row of one block."""

    box: Box
    values: list[float]


def take_probes(ranks: Peers, shards: Sequence[Shard], version: int) -> list[Probe]:
    """Other places for each version. Collective; only rank 0 gets them."""
    rng = random.Random(version)

    def foreign_first(box: Box) -> tuple[bool, float]:
        return not any(at % FP8_BLOCK for at in box.start[-2:]), rng.random()

    quantised = sorted((s for s in shards if isinstance(s, Fp8Shard)), key=lambda s: foreign_first(s.box))
    mine = []
    for shard in quantised[:_FROM_A_RANK]:
        name, start, shape = shard.box
        box = Box(
            name, start, (*(1 for _ in shape[:-1]), min(shape[-1], 32, FP8_BLOCK - start[-1] % FP8_BLOCK))
        )
        mine.append(Probe(box, (shard.part(box).float() * shard.factors(box)).flatten().tolist()))
    everyones = (probe for probes in ranks.gather(mine) for probe in probes)
    return sorted(everyones, key=lambda probe: foreign_first(probe.box))[:_IN_ALL]


def failed_probes(probes: Sequence[Probe], held: Callable[[str], list[Shard]]) -> Iterator[str]:
    """On a server's rank, name the tensors that differ. `held` gives the rank's parts of a tensor."""
    for box, values in probes:
        expected, block = Shard(box, torch.tensor(values).view(box.shape)), blocks_of(box)
        for codes in held(box.name):
            if common := codes.box.overlap(box):
                scales = [each.part(block) for each in held(scale_name(box.name)) if each.box.overlap(block)]
                found = [(codes.part(common).float() * scale).cpu() for scale in scales]
                if not found or not all(torch.equal(each, expected.part(common)) for each in found):
                    yield box.name
