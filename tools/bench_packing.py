"""Measures the packer with shared prefixes: the rows that it saves, its time, and the balance of the ranks.

Groups have real tokens, and rows are counted in the packed micro-batches, not taken from the plan.
docs/performance.md has the method.
"""

import time
from dataclasses import dataclass

import numpy as np
import typer

from megarl.records import BatchLayout, Group, Microbatch, Trajectory
from megarl.rollout.packing import GroupSizes, pack, plan_step

_VOCABULARY = 150_000


@dataclass(frozen=True)
class Shape:
    prompt: int
    shortest: int  # of the responses, whose lengths are uniform
    longest: int


_SHAPES = Shape(1000, 200, 8192), Shape(4000, 50, 1000)


def main(
    groups: int = 128, size: int = 8, max_tokens: int = 16384, ranks: str = "2,8,32", seed: int = 0
) -> None:
    """Pack `groups` groups of `size` responses for each number of data-parallel `ranks`."""
    print(
        "prompt  responses  ranks  micro-batches  saved  allowed  of that  busiest  attention  plan s  pack s"
    )
    for shape in _SHAPES:
        rng = np.random.default_rng(seed)
        step = {number: _group(shape, size, rng) for number in range(groups)}
        sizes = [GroupSizes.of(group) for group in step.values()]
        total = sum(sum(each.lengths) for each in sizes)
        allowed = total - sum(_fewest_rows(each, shape.prompt, max_tokens) for each in sizes)
        for count in map(int, ranks.split(",")):
            layout = BatchLayout(count, ((),), max_tokens, share_prefixes=True)
            start = time.perf_counter()
            plans = plan_step(sizes, layout)
            planned = time.perf_counter()
            updates = [next(pack(step, plan, layout, None, 0)).updates[0] for plan in plans]
            packed = time.perf_counter()
            work = np.array([[_work(each) for each in update.microbatches] for update in updates])
            assert work[..., 0].max() <= max_tokens
            by_rank = work.sum(1)  # [ranks, 2]
            saved, (busiest, attention) = total - by_rank[:, 0].sum(), by_rank.max(0) / by_rank.mean(0)
            print(
                f"{shape.prompt:6}  {f'{shape.shortest}-{shape.longest}':>9}  {count:5}  "
                f"{work[..., 0].size:13}  "
                f"{saved / total:5.1%}  {allowed / total:7.1%}  {saved / allowed:7.3f}  {busiest:7.3f}  "
                f"{attention:9.3f}  {planned - start:6.3f}  {packed - planned:6.3f}"
            )


def _group(shape: Shape, size: int, rng: np.random.Generator) -> Group:
    """Responses that differ from their first token on, so that the prompt is all that they share."""
    prompt, members = rng.integers(_VOCABULARY, size=shape.prompt), []
    for first, length in enumerate(rng.integers(shape.shortest, shape.longest + 1, size)):
        tokens = np.concatenate([prompt, [first], rng.integers(_VOCABULARY, size=length - 1)]).astype(
            np.int32
        )
        mask, zeros = np.arange(len(tokens)) >= shape.prompt, np.zeros_like(tokens)
        members.append(Trajectory(tokens, mask, zeros.astype(np.float32), zeros, None, "", False, 0.0))
    return Group(0, 0, "", members)


def _fewest_rows(group: GroupSizes, prompt: int, max_tokens: int) -> int:
    """A bound that no packer can beat: each micro-batch that holds some of a group must compute its prompt.

    It supposes that responses could be cut anywhere to fill micro-batches, and that ranks need no balance.
    """
    responses = sum(group.lengths) - prompt * len(group.lengths)
    return responses + prompt * -(-responses // (max_tokens - prompt))


def _work(microbatch: Microbatch) -> tuple[int, int]:
    """The rows that a micro-batch computes, and the pairs of a query and a key in its attention."""
    assert microbatch.rows is not None
    starts = np.repeat(microbatch.lengths.cumsum() - microbatch.lengths, microbatch.lengths)
    _, first = np.unique(microbatch.rows, return_index=True)
    return len(first), int((first - starts[first] + 1).sum())


if __name__ == "__main__":
    typer.run(main)
