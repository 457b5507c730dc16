"""What the tests of a sync do on the learner's ranks, and how they judge a server."""

import base64
import functools
import json
import pickle
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from megarl.config.sync import SyncConfig
from megarl.models import read_architecture
from megarl.weights.sync.flags import server_flags
from megarl.weights.sync.weight_sync import WeightSync
from tests.support.models import family_of
from tests.support.servers import post, running_server

PROMPT = list(range(3, 99, 4))  # always the same, so that a stale prefix cache would show


def serving(folder, logs, **options):
    return running_server(folder, logs, sync_flags=server_flags(SyncConfig()), **options)


def make_weight_sync(folder, shards, scratch, architecture=None, replays_routes=False, **sync):
    architecture = architecture or read_architecture(folder)
    options = {"host": "127.0.0.1", "source": folder, "scratch": scratch, "replays_routes": replays_routes}
    return WeightSync(
        SyncConfig(**{"timeout": 120.0} | sync), architecture, shards, dist.group.WORLD, **options
    )


def on_leader(function, *args):
    """Runs it on rank 0 while the others wait."""
    result = function(*args) if dist.get_rank() == 0 else None
    dist.barrier()
    return result


def generate(endpoint, tokens=6):
    sampling = {"max_new_tokens": tokens, "ignore_eos": True}
    return post(endpoint, "generate", input_ids=PROMPT, sampling_params=sampling, return_logprob=True)[
        "meta_info"
    ]


def start_request(endpoint, tokens):
    """Returns once the first token has come. The function that it returns waits for the rest."""
    body = {
        "input_ids": PROMPT,
        "sampling_params": {"max_new_tokens": tokens, "ignore_eos": True},
        "stream": True,
    }
    headers = {"Authorization": f"Bearer {endpoint.api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{endpoint.url}/generate", json.dumps(body).encode(), headers)
    stream = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300)
    stream.readline()

    def finish():
        events = [line.removeprefix(b"data: ") for line in stream if line.startswith(b"data: {")]
        return json.loads(events[-1])["meta_info"]

    return ThreadPoolExecutor(1).submit(finish).result


def overwrite(endpoint, ranks, tensors):
    """Change a server's weights through SGLang's own route, behind the learner's back."""
    # Megatron replaces torch's reader of pickled tensors with its own, which SGLang refuses.
    readers = b"megatron.core.safe_globals\nsafe_load_from_bytes", b"torch.storage\n_load_from_bytes"
    payload = base64.b64encode(pickle.dumps(list(tensors.items()), 3).replace(*readers)).decode()
    post(endpoint, "begin_weight_update")
    post(endpoint, "update_weights_from_tensor", serialized_named_tensors=[payload] * ranks)
    post(endpoint, "end_weight_update")


def fill_with_nan(endpoint, ranks, folder):
    architecture = read_architecture(folder)
    shapes, names = architecture.hf_shapes, architecture.names
    shapes = shapes | {names.head: shapes[names.embedding]}
    overwrite(endpoint, ranks, {name: torch.full(shape, torch.nan) for name, shape in shapes.items()})


@functools.cache
def _oracle(folder):
    return family_of(folder).load(folder)


@torch.no_grad()
def error(reply, folder):
    """The largest difference between a reply's logprobs and those of transformers."""
    logprobs, tokens, _ = zip(*reply["output_token_logprobs"], strict=True)
    logits = _oracle(folder)(torch.tensor([PROMPT + list(tokens)])).logits[0, len(PROMPT) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(tokens)), list(tokens)]
    return float((expected - torch.tensor(logprobs)).abs().max())
