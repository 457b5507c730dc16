"""Benchmarks of the converter, the sync transports and the planner. Linux only.

python tools/bench_weights.py convert [MODEL]
python tools/bench_weights.py sync
python tools/bench_weights.py plan
"""

import contextlib
import io
import json
import multiprocessing
import os
import re
import shutil
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
import torch.distributed as dist
import typer
from safetensors import safe_open
from safetensors.torch import save_file

import megarl.weights.convert.conversion  # noqa: F401  (so that no import is timed)
from megarl.cli.convert import convert
from megarl.config.learner import ParallelConfig
from megarl.config.rollout import ServersConfig
from megarl.config.sync import SyncConfig
from megarl.inference.server import ServerProcess, ServerSpec
from megarl.models import Architecture, read_architecture
from megarl.models.boxes import Box, Shard
from megarl.models.parallel import stage_ranges
from megarl.records import Endpoint
from megarl.weights.inventory import Inventory
from megarl.weights.plan import Planner
from megarl.weights.source import resolve_model
from megarl.weights.sync.flags import server_flags
from megarl.weights.sync.messages import decode_needs, encode, plan_messages
from megarl.weights.sync.weight_sync import WeightSync

app = typer.Typer(add_completion=False, no_args_is_help=True, help=__doc__)
FRESH = multiprocessing.get_context("forkserver")
FRESH.set_forkserver_preload(["megarl.weights.convert.conversion", "megarl.weights.sync.weight_sync"])

QWEN = {
    **{"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 8192},
    **{"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 8, "max_position_embeddings": 4096},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "norm_topk_prob": True},
    **{"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 384},
}
DEEPSEEK_V3 = {
    **{"model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432},
    **{"num_hidden_layers": 61, "first_k_dense_replace": 3, "max_position_embeddings": 163840},
    **{"num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512},
    **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "routed_scaling_factor": 2.5},
    **{"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8},
    **{"topk_group": 4, "moe_intermediate_size": 2048, "norm_topk_prob": True},
}
TRANSPORTS: dict[str, dict[str, Any]] = {
    "sharded": {},
    "sharded, delta": {"delta": True},
    "broadcast": {"transport": "broadcast"},
    "disk": {"transport": "disk"},
}


def memory_mb(field: str, pid: int | str = "self") -> float:
    """VmRSS is the resident memory now, and VmHWM its peak."""
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def reset_peak(pid: int | str = "self") -> float:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return memory_mb("VmRSS", pid)


def measured(function: Callable[..., Any], *args: object) -> tuple[float, float, float, Any]:
    """Seconds, CPU seconds, the peak MB above what was resident before, and the result."""
    before, start, cpu = reset_peak(), time.perf_counter(), time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        result = function(*args)
    return time.perf_counter() - start, time.process_time() - cpu, memory_mb("VmHWM") - before, result


def in_fresh_process(function: Callable[..., Any], *args: object) -> tuple[float, float, float, Any]:
    with ProcessPoolExecutor(1, FRESH) as pool:
        return pool.submit(measured, function, *args).result()


def write_config(folder: Path, config: dict[str, Any]) -> Architecture:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return read_architecture(folder)


def expert_of(name: str) -> int | None:
    found = re.search(r"\.experts\.(\d+)\.", name)
    return int(found[1]) if found else None


@app.command("convert")
def bench_convert(
    model: str = typer.Argument("ibm-granite/granite-3.1-1b-a400m-instruct"),
    bucket_mb: float = 128,
    repeats: int = 5,
) -> None:
    """There and back, in turns with a plain copy; and the memory for a quarter of the layers."""
    source, rows = resolve_model(model, weights=True), defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        copy, there, back, small = (Path(name, folder) for folder in ("copy", "there", "back", "small"))
        for _ in range(repeats):
            for label, function, args in (
                ("plain copy", shutil.copytree, (source, copy)),
                ("to Megatron", convert, (str(source), there, bucket_mb)),
                ("to Hugging Face", convert, (str(there), back, bucket_mb)),
            ):
                shutil.rmtree(args[1], ignore_errors=True)
                os.sync()
                rows[label].append(in_fresh_process(function, *args)[:3])
        print(f"bit for bit: {same_tensors(source, back)}")
        keep_a_quarter(source, small)
        quarter = {
            "to Megatron": in_fresh_process(convert, str(small), small / "there", bucket_mb)[2],
            "to Hugging Face": in_fresh_process(convert, str(small / "there"), small / "back", bucket_mb)[2],
        }
    copy_seconds, copy_cpu, _ = map(median, zip(*rows["plain copy"], strict=True))
    for label, results in rows.items():
        seconds, cpu, peaks = zip(*results, strict=True)
        print(
            f"{label}: {median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), "
            f"{median(seconds) / copy_seconds:.2f} x the copy, {median(cpu) / copy_cpu:.2f} x its CPU time"
        )
        if label in quarter:
            print(f"  {max(peaks):.0f} MB above the imports; {quarter[label]:.0f} MB with 1/4 of the layers")


def open_tensors(folder: Path) -> dict[str, Any]:
    files = [safe_open(file, "pt") for file in folder.glob("*.safetensors")]
    return {name: file for file in files for name in file.keys()}  # noqa: SIM118  (it is no dict)


def same_tensors(one: Path, other: Path) -> bool:
    ours, theirs = open_tensors(one), open_tensors(other)
    pairs = ((ours[name].get_tensor(name), theirs[name].get_tensor(name)) for name in ours)
    return ours.keys() == theirs.keys() and all(
        a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs
    )


def keep_a_quarter(source: Path, dest: Path) -> None:
    config, tensors = json.loads((source / "config.json").read_bytes()), open_tensors(source)
    architecture = write_config(dest, config | {"num_hidden_layers": config["num_hidden_layers"] // 4})
    save_file(
        {name: tensors[name].get_tensor(name) for name in architecture.hf_shapes}, dest / "model.safetensors"
    )


@app.command("sync")
def bench_sync(bucket_mb: float = 16, repeats: int = 3) -> None:
    """Two learner ranks at EP 2 update a real server at TP 2. Each update changes 2% of the elements."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        shapes = write_config(work / "model", QWEN).hf_shapes
        print(f"model: {sum(2 * Box.whole(*item).numel for item in shapes.items()) / 1e6:.0f} MB in bfloat16")
        flags = server_flags(SyncConfig())
        server = ServerProcess(
            "server", ServerSpec(work / "model", "cpu", "bfloat16", ServersConfig(tp=2), work, False, flags)
        )
        try:
            endpoint = server.start()
            children = psutil.Process().children(recursive=True)
            pids = [child.pid for child in children if "scheduler" in " ".join(child.cmdline())]
            with ProcessPoolExecutor(2, FRESH) as pool:
                ranks = [
                    pool.submit(sync_rank, rank, work, endpoint, pids, bucket_mb, repeats) for rank in (0, 1)
                ]
                rows = ranks[0].result()
        finally:
            server.stop()
    for label, results in rows.items():
        typical = {key: median(result[key] for result in results) for key in results[0]}
        share = typical["sync/bytes"] / rows["broadcast"][0]["sync/bytes"]
        print(
            f"{label}: {typical['sync/bytes'] / 1e6:.1f} MB ({share:.1%} of broadcast), "
            f"{typical['sync/seconds']:.2f} s, "
            f"first contact {typical['first']:.2f} s"
        )
    # Only of the very first syncs, since later ones reuse memory that the process has kept.
    first = rows["sharded"][0]
    print(f"sharded, peak extra MB of a rank: learner {first['learner']:.0f}, server {first['server']:.0f}")


def sync_rank(
    rank: int, work: Path, endpoint: Endpoint, pids: list[int], bucket_mb: float, repeats: int
) -> dict[str, list[dict[str, float]]]:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(work / "store"), 2), rank=rank, world_size=2)
    architecture, group, rows = read_architecture(work / "model"), dist.group.WORLD, defaultdict(list)
    assert group is not None
    held = [
        item
        for item in architecture.hf_shapes.items()
        if expert_of(item[0]) in (None, *range(rank, architecture.num_experts, 2))
    ]
    shards = [
        Shard(Box.whole(name, shape), torch.full(shape, 0.01, dtype=torch.bfloat16)) for name, shape in held
    ]
    for number, (label, options) in enumerate([*TRANSPORTS.items()] * repeats):
        sync = SyncConfig(bucket_mb=bucket_mb, **options)
        learner, servers = reset_peak(), [reset_peak(pid) for pid in pids]
        weight_sync = WeightSync(
            sync, architecture, lambda: shards, group, host="127.0.0.1", source=work / "model", scratch=work
        )
        first = weight_sync.sync_weights(0, [endpoint])
        for _, view in shards:
            view.view(-1)[number::50] *= 1.5
        dist.barrier()
        result = weight_sync.sync_weights(1, [endpoint])
        if first.failed or result.failed:
            raise RuntimeError(first.failed | result.failed)
        server = max(memory_mb("VmHWM", pid) - before for pid, before in zip(pids, servers, strict=True))
        extra = {
            "first": first.metrics["sync/seconds"],
            "learner": memory_mb("VmHWM") - learner,
            "server": server,
        }
        rows[label].append(result.metrics | extra)
        weight_sync.close()
        del weight_sync
        dist.barrier()
    return rows


@app.command("plan")
def bench_plan(stages: int = 16, ep: int = 32, servers: int = 8, tp: int = 32) -> None:
    """The planner alone, on DeepSeek-V3's shapes. A server's EP equals its TP."""
    with tempfile.TemporaryDirectory() as name:
        architecture = write_config(Path(name), DEEPSEEK_V3)
    held, needs = learner_boxes(architecture, stages, ep), server_boxes(architecture, tp)
    limit, layouts = 256 << 20, [encode(boxes) for boxes in needs]
    inventory, links = Inventory.of(architecture, held), Counter[tuple[int, int, int]]()
    for server in range(servers):
        planner = Planner(inventory.holdings, turn=server)
        for receiver, boxes in enumerate(needs):
            for piece in (piece for box in boxes for piece in planner.pieces(box, limit // 2)):
                links[piece.holder, server, receiver] += 2 * piece.box.numel
    sent, received = Counter[int](), Counter[tuple[int, int]]()
    for (sender, server, receiver), nbytes in links.items():
        sent[sender] += nbytes
        received[server, receiver] += nbytes
    [(busiest, most)], model = sent.most_common(1), sum(entry.nbytes for entry in inventory.tensors.values())
    seconds, cpu, peak, planned = in_fresh_process(
        plan_rank, architecture, held, layouts, busiest, servers, limit
    )
    assert planned == most, "a rank that plans alone must agree with the whole plan"
    print(f"model: {model / 2e9:.0f}B parameters, {model / 1e9:.0f} GB, {len(inventory.tensors)} tensors")
    print(f"one of {len(held)} ranks plans in {seconds:.1f} s ({cpu:.1f} s of CPU) and {peak:.0f} MB")
    print(f"busiest sender: {most / 1e9:.1f} GB, {most * len(held) / sent.total():.3f} x the mean")
    print(f"busiest link: {max(links.values()) / 1e9:.2f} GB")
    print(f"busiest receiver: {max(received.values()) / 1e9:.1f} GB")


def plan_rank(
    architecture: Architecture, held: list[Any], layouts: list[bytes], rank: int, servers: int, limit: int
) -> int:
    """What a rank does at first contact with all the servers. Returns the bytes that it will send."""
    inventory, names, plans = Inventory.of(architecture, held), {box.name for box, _ in held[rank]}, []
    for server in range(servers):
        needs = [decode_needs(layout, names) for layout in layouts]
        plans += plan_messages(
            Planner(inventory.holdings, turn=server), inventory.tensors, rank, needs, limit
        )
    return sum(message.nbytes for message in plans)


def learner_boxes(architecture: Architecture, stages: int, ep: int) -> list[list[tuple[Box, str]]]:
    ranges = stage_ranges(ParallelConfig(pp=stages), architecture.num_layers)
    stage_of = {layer: stage for stage, layers in enumerate(ranges) for layer in layers}
    held: list[list[tuple[Box, str]]] = [[] for _ in range(stages * ep)]
    for name, shape in architecture.hf_shapes.items():
        layer, expert = re.match(r"model\.layers\.(\d+)", name), expert_of(name)
        stage = stage_of[int(layer[1])] if layer else 0 if "embed" in name else stages - 1
        for rank in range(ep) if expert is None else [expert * ep // architecture.num_experts]:
            held[stage * ep + rank].append((Box.whole(name, shape), "bfloat16"))
    return held


def server_boxes(architecture: Architecture, tp: int) -> list[list[Box]]:
    """As SGLang cuts DeepSeek-V3: whole experts, rows or columns of large matrices, all of the rest."""
    needs: list[list[Box]] = [[] for _ in range(tp)]
    for name, shape in architecture.hf_shapes.items():
        expert, whole = expert_of(name), Box.whole(name, shape)
        for rank in range(tp) if expert is None else [expert * tp // architecture.num_experts]:
            if expert is not None or len(shape) == 1 or "_a_proj" in name or ".gate." in name:
                needs[rank].append(whole)
            elif "o_proj" in name or "down_proj" in name:
                needs[rank].append(Box(name, (0, rank * shape[1] // tp), (shape[0], shape[1] // tp)))
            else:
                needs[rank].append(Box(name, (rank * shape[0] // tp, 0), (shape[0] // tp, shape[1])))
    return needs


if __name__ == "__main__":
    app()
