"""What an FP8 sync allocates on the fake device, on a rank of the `deepseek-v3` recipe."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist

from megarl.cluster.peers import Peers
from megarl.inference.sglang_flags import server_ranks
from megarl.models.fp8 import Fp8Tensors
from megarl.weights.flat import dtype_name
from megarl.weights.formats.safetensors import TensorSpec
from megarl.weights.plan import Holdings, Planner
from megarl.weights.quantise import Quantiser
from megarl.weights.sync.messages import plan_messages
from megarl.weights.sync.transport import Sender
from megarl.weights.sync.wire import Delivery, send_all
from tests.rehearsal.fake_device import fake_rank
from tests.rehearsal.fake_process import run_on_fake_gpu
from tests.rehearsal.memory_trace import memory
from tests.rehearsal.recipe_rank import build_learner, recipe_job
from tests.support.recipes import write_shapes

pytestmark = [pytest.mark.engines, pytest.mark.slow, pytest.mark.needs("compiler")]


def sync_all_that_a_rank_holds(job):
    """Returns the bytes that were sent, and the peak beyond what the learner had before."""
    sent, architecture = [], job.architecture
    link = SimpleNamespace(
        failure=None, send=lambda part, peer: sent.append(part.nbytes), wait=lambda _: None
    )
    with fake_rank(job.ranks // 2, job.ranks):
        learner = build_learner(job)
        memory.take_peak()
        before, tensors = memory.allocated, Fp8Tensors(architecture, server_ranks(job.config.rollout.servers))
        ranks = Peers(dist.new_group(backend="gloo"))
        shards = Quantiser(architecture, tensors, learner.shards, ranks, learner.shard_groups)()
        specs = {s.box.name: TensorSpec(s.box.name, dtype_name(s.dtype), s.box.shape) for s in shards}
        limit = Sender.bucket_bytes.fget(
            SimpleNamespace(sync=job.config.sync, inventory=SimpleNamespace(quantised=True))
        )
        boxes = [shard.box for shard in shards]
        messages = plan_messages(Planner(Holdings([boxes])), specs, 0, [dict(enumerate(boxes))], limit)
        send_all([Delivery(link, messages, None)], 1, shards)
        return sum(sent), memory.take_peak().bytes - before


def test_it_takes_at_most_two_buckets(tmp_path):
    job = recipe_job("deepseek-v3", write_shapes("deepseek-v3", tmp_path))
    sent, extra = run_on_fake_gpu(sync_all_that_a_rank_holds, job)
    bucket = job.config.sync.bucket_mb * 2**20
    print(f"{sent / bucket:.1f} buckets sent, with {extra / bucket:.2f} of extra memory")
    assert extra <= 2 * bucket < sent / 2
