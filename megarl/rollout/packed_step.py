"""The controller's part in packing: it plans a step from its sizes, and has the workers carry that out."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from megarl.processes.tasks import gather_or_cancel
from megarl.records import Batch, BatchLayout, Reference
from megarl.rollout.buffer import Entry
from megarl.rollout.packing import GroupSizes, plan_step
from megarl.rollout.worker import Worker
from megarl.rundir.samples import Example, Snapshot

_EXAMPLES = 2
_EXPERT_LOAD_GROUPS = 32  # only so many of a step's groups are counted: all its routes may be tens of GB


@dataclass(frozen=True)
class PackedStep:
    """All that a step needs from its groups' payloads."""

    layout: BatchLayout
    batches: list[list[Reference[Batch]]]  # [data rank][pipeline stage]
    examples: list[Example]
    snapshot: Snapshot | None


async def pack_step(
    workers: Sequence[Worker], entries: list[Entry], layout: BatchLayout, *, version: int, with_snapshot: bool
) -> PackedStep:
    """Pack the step that trains policy `version` on `entries`. It changes nothing, so it may run early."""
    sizes = [GroupSizes(e.lengths, e.loss_tokens, len(e.rewards), e.prefixes) for e in entries]
    plans = await asyncio.to_thread(plan_step, sizes, layout)  # a sync may need the controller meanwhile
    payloads = [entry.payload for entry in entries]

    async def pack_rank(rank: int) -> list[Reference[Batch]]:
        """Have a worker pack one data-parallel rank's batch, from only the groups that it draws on."""
        needed = {group for plan in plans[rank] for sequences in plan.microbatches for group, _ in sequences}
        groups = {number: payloads[number] for number in sorted(needed)}
        return await workers[rank % len(workers)].pack(groups, plans[rank], layout, version)

    batches = await gather_or_cancel(map(pack_rank, range(layout.data_ranks)))
    examples, snapshot = await workers[0].examples(payloads[:_EXAMPLES]), None
    if with_snapshot:
        snapshot = Snapshot(examples, await workers[0].expert_load(payloads[:_EXPERT_LOAD_GROUPS]))
    return PackedStep(layout, batches, examples, snapshot)
