from datetime import timedelta
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.kernels.cases import GRAD_TOLERANCE, ROUTES, assert_exact, assert_near, make_case

SHARD = 16


def sharded_case(where, group, kept_sizes=None, **options):
    """Return this rank's case, and its part of the whole problem's answer."""
    shards, rank = dist.get_world_size(group), dist.get_rank(group)
    case = make_case(where, rows=shards * SHARD, temperature=0.7, **options)
    last = options.get("vocab_size", shards * SHARD) - 1
    edges = torch.tensor([0, SHARD - 1, SHARD, 2 * SHARD - 1, 2 * SHARD, last]).clamp(max=last)
    case.targets[:6] = edges[: len(case.targets)]
    if kept_sizes is not None:
        case.keep(kept_sizes)
    expected, mine = case.exact(), slice(rank * SHARD, (rank + 1) * SHARD)
    case.weight = case.weight.detach()[mine].requires_grad_()
    case.options["group"] = group
    return case, (*expected[:-1], expected[-1][mine])


def check_values(where, group):
    # No padding; a shard partly padding; one with a single column; all shards but the first padding.
    paddings = [{}, {"vocab_size": 2 * SHARD - 3}, {"vocab_size": SHARD + 1}, {"vocab_size": SHARD}]
    for route, padding, dtype in product(ROUTES, paddings, [torch.float32, torch.bfloat16]):
        case, expected = sharded_case(where, group, tokens=7, dtype=dtype, **padding)
        results = case.run(route)
        assert_exact(results, expected)
        for result in results[:4]:
            largest = result.detach().float().clone()
            dist.all_reduce(largest, dist.ReduceOp.MAX, group)
            assert torch.equal(largest, result.float()), "ranks disagree"
    for route in ROUTES:
        case, expected = sharded_case(where, group, tokens=0)
        assert_exact(case.run(route), expected)
    # Sets within one shard and across several, and rows without one.
    for route, padding in product(ROUTES, paddings):
        case, expected = sharded_case(where, group, [1, 2, 0, 9, SHARD, 1, 1], tokens=7, **padding)
        assert_exact(case.run(route), expected)


def check_far_apart_peaks(where, group):
    for route, offset in product(ROUTES, [1e4, -1e4]):
        case = make_case(where, tokens=3, hidden=2, rows=dist.get_world_size(group) * SHARD, vocab_size=20)
        with torch.no_grad():
            case.hidden[:, 0], case.hidden[:, 1] = offset, 1
            case.weight.round_()[:, 0] = 1 + torch.arange(len(case.weight)) // SHARD
        expected = case.exact()
        case.weight = case.weight.split(SHARD)[dist.get_rank(group)]
        assert_exact(getattr(case, route)(group=group), expected[:3])


def check_partial_hidden_grad_and_collectives(where, group):
    for route, collectives in (("one_pass", 3), ("two_passes", 1)):
        case, expected = sharded_case(where, group, vocab_size=SHARD + 5)
        buffer = torch.zeros_like(case.weight)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            getattr(case, route)(reduce_hidden_grad=False, weight_grad=buffer)[0].backward()
        assert all_reduce.call_count == collectives
        dist.all_reduce(case.hidden.grad, group=group)
        assert_near(case.hidden.grad, expected[3], GRAD_TOLERANCE[torch.float32])
        assert_near(buffer, expected[4], GRAD_TOLERANCE[torch.float32])


def run_rank(rank, store, where):
    torch.set_num_threads(1)
    # gloo also carries CUDA tensors, which lets the three ranks share one GPU.
    dist.init_process_group(
        "gloo", store=dist.FileStore(store, 3), rank=rank, world_size=3, timeout=timedelta(seconds=120)
    )
    # In the pair, a rank's place in the group is not its place in the world.
    pair, alone = dist.new_group([1, 2]), dist.new_group([0])
    for group in [dist.group.WORLD, pair] if rank else [dist.group.WORLD]:
        check_values(where, group)
        check_far_apart_peaks(where, group)
        check_partial_hidden_grad_and_collectives(where, group)
    if rank == 0:
        case, expected = sharded_case(where, alone)
        assert_exact(case.run("one_pass"), expected)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.engines
def test_shards_match_the_whole_vocabulary(where, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (str(tmp_path / "store"), where), nprocs=3)
