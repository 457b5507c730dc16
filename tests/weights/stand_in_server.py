"""A one-rank server with SGLang's routes for weights, for machines that have a GPU but no SGLang.

It calls megarl's real receiver. For `broadcast` it joins and receives by the torch calls that SGLang makes.
"""

import base64
import hashlib
import json
import os
import pickle
import signal
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from megarl.weights.flat import raw_bytes
from megarl.weights.sync import receiver, wire
from megarl.weights.sync.flags import LOADER
from tests.support.gpus import take_gpu
from tests.weights import fake_nccl

ROUNDED, NEGATED = "model.norm.weight", "model.layers.1.post_attention_layernorm.weight"


@dataclass(frozen=True)
class StandInSpec:
    """`fault` names a function below, which rigs the server's process."""

    device: str
    fault: str | None = None
    fakes_nccl: bool = False
    gpu: int = 0


def digest(tensor):
    return hashlib.sha256(raw_bytes(tensor)).hexdigest()


class TransposedModel(torch.nn.Module):
    """Holds each matrix transposed, so that boxes land in strided views."""

    def __init__(self, shapes, device):
        super().__init__()
        noise = (torch.randn(shape[::-1], dtype=torch.bfloat16, device=device) for shape in shapes.values())
        self.weights = torch.nn.ParameterList(noise)
        self.by_name = dict(zip(shapes, self.weights, strict=True))

    def load_weights(self, named_tensors):
        for name, tensor in named_tensors:
            self.by_name[name].data.copy_(tensor.t())


class Routes:
    def __init__(self, shapes, device):
        self._model, self._device, self._groups = TransposedModel(shapes, device), device, {}

    def server_info(self):
        return {"tp_size": 1, "dp_size": 1, "pp_size": 1, "custom_weight_loader": [LOADER]}

    def update_weights_from_tensor(self, serialized_named_tensors, **_):
        receiver.loader(self._model, pickle.loads(base64.b64decode(serialized_named_tensors[0])))

    def weights_checker(self, action, names=None, **_):
        weights = {name: self._model.by_name[name].data for name in names or self._model.by_name}
        if action == "reset_tensors":
            for weight in weights.values():
                weight.normal_()
        return {"ranks": [{"checksums": {name: digest(weight.t()) for name, weight in weights.items()}}]}

    def init_weights_update_group(self, master_address, master_port, group_name, backend, **_):
        store = dist.PrefixStore(group_name, dist.TCPStore(master_address, master_port))
        if dist.ProcessGroupNCCL is fake_nccl.ProcessGroupNCCL:  # which torch would not take for a back end
            store = dist.PrefixStore("cuda/", dist.PrefixStore(f"{group_name}/", store))
            self._groups[group_name] = dist.ProcessGroupNCCL(store, 1, 2, dist.ProcessGroupNCCL.Options())
            return
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self._groups[group_name], _ = distributed_c10d._new_process_group_helper(
            2, 1, [], dist.Backend(backend), store, group_name=group_name, timeout=dist.default_pg_timeout
        )

    def update_weights_from_distributed(self, names, shapes, group_name, **_):
        sizes = [torch.Size(shape).numel() for shape in shapes]
        flat = torch.empty(sum(sizes), dtype=torch.bfloat16, device=self._device)
        self._groups[group_name].broadcast(flat.view(torch.uint8), 0).wait()
        tensors = (part.view(shape) for part, shape in zip(flat.split(sizes), shapes, strict=True))
        self._model.load_weights(zip(names, tensors, strict=True))


class Handler(BaseHTTPRequestHandler):
    """Routes that `Routes` lacks, such as pausing and flushing, succeed and do nothing."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        route = getattr(self.server.routes, self.path[1:], lambda **_: None)
        reply = json.dumps(route(**body)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST

    def log_message(self, *_):
        pass


def serve(http_server, shapes, spec):
    if spec.fakes_nccl:
        fake_nccl.install()
    if spec.fault:
        globals()[spec.fault]()
    http_server.routes = Routes(shapes, "cpu" if spec.device == "cpu" else take_gpu(spec.gpu))
    http_server.serve_forever()


def never_arrives():
    receiver._Receiver._update = lambda *_: threading.Event().wait()


def never_connects():
    receiver._Receiver._connect = lambda *_: threading.Event().wait()


def dies_in_transfer():
    wire.unpack = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def freezes_in_transfer():
    wire.unpack = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)


def dies_in_broadcast():
    receive = Routes.update_weights_from_distributed

    def receive_one_bucket(*args, **kwargs):
        receive(*args, **kwargs)
        dies_before_broadcast()

    Routes.update_weights_from_distributed = receive_one_bucket


def dies_before_broadcast():
    Routes.update_weights_from_distributed = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)


def holds_other_values():
    """The last norm is held in float16, and the one before it negated, as SGLang holds -exp(A_log)."""
    build, load = TransposedModel.__init__, TransposedModel.load_weights

    def build_narrower(model, shapes, device):
        build(model, shapes, device)
        model.by_name[ROUNDED].data = model.by_name[ROUNDED].data.half()

    def load_and_negate(model, named_tensors):
        load(model, named_tensors := list(named_tensors))
        if NEGATED in dict(named_tensors):
            model.by_name[NEGATED].data.copy_(-model.by_name[NEGATED])

    TransposedModel.__init__, TransposedModel.load_weights = build_narrower, load_and_negate
