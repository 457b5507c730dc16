"""Measure the fused head and the gradient-buffer kernels against their peers, on a CPU or a GPU.

    python tools/bench_kernels.py [head] [kept] [scaling] [unscale] [--device cuda] [--peers verl liger]

Variants take turns, and a ratio is the median of its rounds. A CPU run uses one thread, counts CPU time
and reads memory from Linux's /proc. See docs/kernels.md.
"""

import argparse
import importlib.util
import runpy
import statistics
import sys
import time
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from megarl_kernels import linear_logprob, linear_token_loss, scale_, sum_of_squares

SETTINGS = ("tokens", "hidden", "vocab", "dtype", "backend", "elements", "chunks")
DEFAULTS = {
    "cpu": (2048, 576, 49152, "float32", "torch", 50_000_000, [128, 256, 512]),
    "cuda": (8192, 4096, 131072, "bfloat16", "triton", 1_000_000_000, [512, 2048, 8192]),
}
PARTS = ("head", "kept", "scaling", "unscale")
INSTALL_PEERS = "pip install --no-deps --target DIR verl==0.9.1 liger-kernel==0.8.7"
TEMPERATURE = 0.8
MIB = 1 << 20

Variant = Callable[[], Sequence[Tensor]]
TwoPassHead = Callable[[Tensor, Tensor, Tensor, float], Sequence[Tensor]]


@dataclass(frozen=True)
class Problem:
    """A clipped policy gradient with an entropy bonus."""

    hidden: Tensor  # [T, H]
    weight: Tensor  # [V, H]
    targets: Tensor  # [T]
    old_logprob: Tensor  # [T]
    advantage: Tensor  # [T]

    @classmethod
    def random(cls, options: argparse.Namespace) -> "Problem":
        torch.manual_seed(0)
        dtype = getattr(torch, options.dtype)
        with torch.device(options.device):
            hidden = torch.randn(options.tokens, options.hidden).to(dtype)
            weight = (torch.randn(options.vocab, options.hidden) / options.hidden**0.5).to(dtype)
            targets = torch.randint(options.vocab, (options.tokens,))
            # Well inside or well outside the clip, so that rounding cannot move a token across it.
            drift = 0.5 * torch.randint(-1, 2, (options.tokens,))
            old_logprob = linear_logprob(hidden, weight, targets, TEMPERATURE)[0] + drift
            advantage = torch.randn(options.tokens)
        return cls(hidden.requires_grad_(), weight.requires_grad_(), targets, old_logprob, advantage)

    def repeated(self, times: int) -> "Problem":
        return replace(
            self,
            hidden=self.hidden.detach().repeat(times, 1).requires_grad_(),
            targets=self.targets.repeat(times),
            old_logprob=self.old_logprob.repeat(times),
            advantage=self.advantage.repeat(times),
        )

    def token_loss(self, rows: slice, logprob: Tensor, entropy: Tensor) -> Tensor:
        ratio, advantage = (logprob - self.old_logprob[rows]).exp(), self.advantage[rows]
        return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) - 0.01 * entropy

    def one_pass(self, backend: str, weight_grad: Tensor | None = None) -> Sequence[Tensor]:
        inputs = (self.hidden, self.weight, self.targets, self.token_loss, TEMPERATURE, backend)
        loss, *_ = linear_token_loss(*inputs, weight_grad=weight_grad)
        return torch.autograd.grad(loss, inputs[:2] if weight_grad is None else self.hidden)

    def truncated(self, backend: str, size: int) -> Variant:
        """The same loss over kept sets of `size` ids, spread over the vocabulary, with a KL-like term."""
        vocab = len(self.weight)
        ids = (self.targets.cpu()[:, None] + torch.randperm(vocab - 1)[:size] + 1) % vocab
        ids[:, 0] = self.targets.cpu()
        kept = ids.flatten().int(), torch.full((len(ids),), ids.shape[1])

        def token_loss(rows: slice, logprob: Tensor, entropy: Tensor, kept_logprob: Tensor) -> Tensor:
            return self.token_loss(rows, kept_logprob, entropy) + 0.01 * logprob

        def run() -> Sequence[Tensor]:
            inputs = (self.hidden, self.weight, self.targets, token_loss, TEMPERATURE, backend)
            return torch.autograd.grad(linear_token_loss(*inputs, kept=kept)[0], inputs[:2])

        return run

    def two_passes(self, head: TwoPassHead) -> Sequence[Tensor]:
        logprob, entropy = head(self.hidden, self.weight, self.targets, TEMPERATURE)
        loss = self.token_loss(slice(None), logprob, entropy.float()).sum()
        return torch.autograd.grad(loss, (self.hidden, self.weight))

    def bare_products(self, chunk: int) -> Variant:
        """The floor: the three products alone, into memory that is allocated beforehand."""
        hidden, weight = self.hidden.detach(), self.weight.detach()
        # The same spacing of rows as the head's, or the floor would be slower than it need be.
        buffer = hidden.new_zeros(min(chunk, len(hidden)), len(weight) + 64)[:, : len(weight)]
        d_hidden, d_weight = torch.zeros_like(hidden), torch.zeros_like(weight)

        def run() -> Sequence[Tensor]:
            for index, rows in enumerate(hidden.split(chunk)):
                logits = torch.mm(rows, weight.T, out=buffer[: len(rows)])
                torch.mm(logits, weight, out=d_hidden[index * chunk : (index + 1) * chunk])
                d_weight.addmm_(logits.T, rows, beta=min(index, 1))
            return ()

        return run


def naive_head(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    logprobs = (hidden / temperature @ weight.T).float().log_softmax(1)
    return logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1)


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise SystemExit(
            f"{name} is not installed. Run `{INSTALL_PEERS}` and set PYTHONPATH=DIR, "
            "or pass --peers with no names."
        )
    return Path(spec.origin).parent


def peer_heads(options: argparse.Namespace) -> dict[str, TwoPassHead]:
    heads: dict[str, TwoPassHead] = {}
    if "verl" in options.peers:
        # This file needs only torch, while `import verl` needs all of verl's requirements.
        source = package_folder("verl") / "utils/experimental/torch_functional.py"
        fused = runpy.run_path(str(source))["FusedLinearForPPO"]
        heads |= {f"verl, chunk {chunk}": fused(chunk) for chunk in options.chunks}
    if "verl" in options.peers and options.device == "cuda":
        # Its Triton kernels need little of verl either, so the two packages above them are left empty.
        for name, folder in {"verl": source.parents[2], "verl.utils": source.parents[1]}.items():
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [str(folder)]
        kernel = importlib.import_module("verl.utils.kernel.linear_cross_entropy")
        heads["verl, Triton"] = kernel.linear_cross_entropy
    if "liger" in options.peers:
        package_folder("liger_kernel")
        from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction as Liger

        def liger(*inputs: Tensor | float) -> tuple[Tensor, Tensor]:
            negated, entropy = Liger.apply(*inputs, return_entropy=True)
            return -negated, entropy

        heads["Liger"] = liger
    return heads


@dataclass
class Samples:
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    result_bytes: int = 0


def resident_bytes(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(name))


def measure(run: Variant, device: str, samples: Samples) -> None:
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        results = run()
        torch.cuda.synchronize()
        seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before, start = resident_bytes("VmRSS"), time.process_time()
        results = run()
        seconds, peak = time.process_time() - start, resident_bytes("VmHWM")
    samples.seconds.append(seconds)
    samples.peak_bytes = max(samples.peak_bytes, peak - before)
    samples.result_bytes = sum(result.nbytes for result in results)


def compare(title: str, variants: dict[str, Variant], device: str, rounds: int) -> None:
    """Print a Markdown table, with each variant's time as a multiple of the first's."""
    table = {name: Samples() for name in variants}
    for _ in range(rounds):
        for name, run in variants.items():
            measure(run, device, table[name])
    first = next(iter(table.values())).seconds
    print(f"\n{title}\n\n| Variant | ms | Ratio | Range | Peak MiB | Less gradients |\n|---|{'--:|' * 5}")
    for name, samples in table.items():
        ratios = [ours / theirs for ours, theirs in zip(samples.seconds, first, strict=True)]
        print(
            f"| {name} | {1000 * statistics.median(samples.seconds):,.1f} | {statistics.median(ratios):.2f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} | {samples.peak_bytes / MIB:,.0f} "
            f"| {max(0, samples.peak_bytes - samples.result_bytes) / MIB:,.0f} |",
            flush=True,
        )


def check_agreement(variants: dict[str, Variant], tolerance: float) -> None:
    """Show that the variants do the same work. This also warms them up."""
    (first, reference), *others = variants.items()
    expected = reference()
    for name, run in others:
        for got, want in zip(run(), expected, strict=True):
            error = float((got.float() - want.float()).norm() / want.float().norm())
            if not error <= tolerance:
                raise SystemExit(f"{name} differs from {first} by {error:.1e}, more than {tolerance:.0e}")


def bench_head(options: argparse.Namespace) -> None:
    heads: dict[str, TwoPassHead] = {"linear_logprob": partial(linear_logprob, backend=options.backend)}
    heads |= {**peer_heads(options), "naive": naive_head}
    problem = Problem.random(options)
    variants: dict[str, Variant] = {"linear_token_loss": partial(problem.one_pass, options.backend)}
    variants |= {name: partial(problem.two_passes, head) for name, head in heads.items()}
    check_agreement(variants, 1e-3 if options.dtype == "float32" else 5e-2)
    main_grad = torch.zeros_like(problem.weight, dtype=torch.float32)
    variants["linear_token_loss, weight_grad"] = partial(problem.one_pass, options.backend, main_grad)
    variants |= {f"three products, chunk {chunk}": problem.bare_products(chunk) for chunk in options.chunks}
    shape = f"{options.tokens:,} tokens, hidden {options.hidden:,}, vocabulary {options.vocab:,}"
    compare(f"Forward and backward: {shape}, {options.dtype}", variants, options.device, options.rounds)


def bench_kept(options: argparse.Namespace) -> None:
    problem = Problem.random(options)
    variants: dict[str, Variant] = {"no sets": partial(problem.one_pass, options.backend)}
    variants |= {f"sets of {size:,}": problem.truncated(options.backend, size) for size in (50, 1024, 4096)}
    problem.one_pass(options.backend)
    compare("linear_token_loss with top-k's kept sets", variants, options.device, options.rounds)


def bench_scaling(options: argparse.Namespace) -> None:
    problem = Problem.random(options)
    variants: dict[str, Variant] = {
        f"{times * options.tokens:,} tokens": partial(problem.repeated(times).one_pass, options.backend)
        for times in (1, 10)
    }
    problem.one_pass(options.backend)
    compare("linear_token_loss at ten times the tokens", variants, options.device, options.rounds)


def bench_unscale(options: argparse.Namespace) -> None:
    """Both variants unscale by 1 and clip to a bound that is not reached, so the data never drifts."""
    grad = torch.randn(options.elements, device=options.device)
    overflow, inverse_scale = grad.new_zeros(1), grad.new_ones(1)
    bound = 2 * options.elements**0.5

    def ours() -> Sequence[Tensor]:
        norm = sum_of_squares([grad], options.backend).sqrt() * inverse_scale[0]
        scale_([grad], (bound / norm).clamp(max=1.0) * inverse_scale[0], options.backend)
        return [norm]

    def stock() -> Sequence[Tensor]:
        torch._amp_foreach_non_finite_check_and_unscale_([grad], overflow, inverse_scale)
        norm = torch.linalg.vector_norm(grad)
        grad.mul_((bound / norm).clamp(max=1.0))
        return [norm]

    variants: dict[str, Variant] = {"sum_of_squares, scale_": ours, "torch's unscale, norm, clip": stock}
    check_agreement(variants, 1e-2)
    compare(f"{options.elements:,} float32 gradients", variants, options.device, 5 * options.rounds)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="default: all")
    parser.add_argument("--device", choices=DEFAULTS, default="cpu", help="also sets the default sizes")
    parser.add_argument("--peers", nargs="*", choices=["verl", "liger"], default=["verl", "liger"])
    parser.add_argument("--chunks", nargs="+", type=positive, help="for verl and the bare products")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--backend", choices=["torch", "triton"])
    for name in ("tokens", "hidden", "vocab", "elements"):
        parser.add_argument(f"--{name}", type=positive)
    parser.set_defaults(**dict(zip(SETTINGS, DEFAULTS[parser.parse_args().device], strict=True)))
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no GPU")
    return options


def main() -> None:
    options = parse_options()
    torch.set_num_threads(1)
    machine = torch.cuda.get_device_name() if options.device == "cuda" else "one CPU thread"
    print(f"torch {torch.__version__}, {machine}, backend {options.backend}")
    benchmarks = dict(zip(PARTS, (bench_head, bench_kept, bench_scaling, bench_unscale), strict=True))
    for part in options.parts or PARTS:
        benchmarks[part](options)


if __name__ == "__main__":
    main()
