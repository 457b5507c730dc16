"""One call of the head: its checked arguments, and the matrix products of each chunk of rows."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from megarl_kernels import arguments
from megarl_kernels.backends import Backend, load_backend
from megarl_kernels.kept import KeptSets, KeptShard
from megarl_kernels.softmax import stats_of_no_columns

# Each chunk reads and writes the whole weight gradient, so it must be tall enough to hide that traffic.
_CPU_CHUNK_ROWS = 512
_GPU_CHUNK_ROWS = 2048
# A GPU does a chunk of a narrower shard faster than the host launches it, so that gets twice the rows.
_NARROW_SHARD = 65536
# cuBLAS falls back to kernels a fifth as fast if a product's size is no multiple of this.
_CUBLAS_MULTIPLE = 8
# Rows of logits start on aligned addresses whatever the vocabulary, as tensor cores and wide loads need.
_ROW_ALIGNMENT = 64


@dataclass(frozen=True)
class Head:
    """The checked arguments of one call, except `hidden` and `weight`, which autograd must hold itself."""

    kernels: Backend
    columns: Tensor  # int64 [T]: each target's row in this shard, or -1
    width: int  # this shard's rows that are not padding
    scale: float  # the factor on the logits: logit_scale / temperature
    chunk_rows: int
    group: dist.ProcessGroup | None  # None for a single shard
    reduce_hidden_grad: bool
    weight_grad: Tensor | None  # None if gradients are off
    kept: KeptShard | None

    @classmethod
    def checked(
        cls,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        backend: str,
        logit_scale: float,
        vocab_size: int | None,
        group: dist.ProcessGroup | None,
        reduce_hidden_grad: bool,
        weight_grad: Tensor | None,
        chunk_size: int | None,
        kept: KeptSets | None,
    ) -> "Head":
        """Check the arguments of `linear_logprob`, and find each target's place in this rank's shard."""
        arguments.check_tensors(hidden, weight, targets)
        if chunk_size is None:
            chunk_size = _default_chunk_rows(weight)
        arguments.check_positive(temperature=temperature, logit_scale=logit_scale, chunk_size=chunk_size)
        if weight_grad is not None:
            arguments.check_weight_grad(weight_grad, weight)
        kernels = load_backend(backend, hidden.device)
        rank, shards = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        if vocab_size is None:
            vocab_size = shards * len(weight)
        arguments.check_targets(targets, vocab_size, shards * len(weight))
        if kept is not None:
            arguments.check_kept_form(*kept, targets)
            kept = kept[0].to(hidden.device), kept[1].to(hidden.device)
            arguments.check_kept_ids(*kept, targets, vocab_size)
        width = max(0, min(len(weight), vocab_size - rank * len(weight)))
        columns = targets.long() - rank * len(weight)
        return cls(
            kernels=kernels,
            columns=columns.masked_fill_((columns < 0) | (columns >= width), -1),
            width=width,
            scale=logit_scale / temperature,
            chunk_rows=chunk_size,
            group=group if shards > 1 else None,
            reduce_hidden_grad=reduce_hidden_grad,
            weight_grad=weight_grad if torch.is_grad_enabled() else None,
            kept=None if kept is None else KeptShard.of(*kept, rank * len(weight), width),
        )

    def autograd_inputs(self, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return hidden, weight and an anchor, each requiring a gradient only if one is to be formed.

        The anchor keeps the results in the graph when `weight_grad` is all that is trained.
        """
        anchor = torch.empty(0, requires_grad=self.weight_grad is not None)
        if not torch.is_grad_enabled():
            return hidden.detach(), weight.detach(), anchor
        return hidden, weight if self.weight_grad is None else weight.detach(), anchor

    def chunks(self) -> list[slice]:
        """The slices of rows whose logits exist at a time."""
        total = len(self.columns)
        return [slice(i, min(i + self.chunk_rows, total)) for i in range(0, total, self.chunk_rows)]

    def sum_over_shards_(self, d_hidden: Tensor) -> None:
        """Sum the hidden states' gradient [T, H] over the shards in place, if the caller asked for that."""
        if self.group is not None and self.reduce_hidden_grad and len(d_hidden):
            dist.all_reduce(d_hidden, group=self.group)


class Sweep:
    """One pass over the chunks. It holds one chunk of logits, and the float32 gradients so far."""

    def __init__(
        self, head: Head, hidden: Tensor, weight: Tensor, wanted: tuple[bool, ...] = (False, False, False)
    ) -> None:
        """Allocate the buffers. `wanted` says which of `Head.autograd_inputs` need a gradient."""
        for_hidden, for_weight, for_buffer = wanted
        self._head, self._hidden, self._weight = head, hidden, weight[: head.width]
        self._spans = _aligned_spans(self._weight)
        self._logits = self._chunk_buffer(torch.float32)
        # The products take both operands in one type, so a half-precision gradient needs its own buffer.
        in_place = hidden.dtype == torch.float32 or not any(wanted)
        self._d_logits = self._logits if in_place else self._chunk_buffer(hidden.dtype)
        self.d_hidden = hidden.new_zeros(hidden.shape, dtype=torch.float32) if for_hidden else None
        self.d_weight = weight.new_empty(weight.shape, dtype=torch.float32) if for_weight else None
        if self.d_weight is not None:
            # The first chunk overwrites the other rows, which saves filling and then reading them.
            self.d_weight[head.width if len(hidden) else 0 :] = 0
        self._weight_sum = head.weight_grad if for_buffer else self.d_weight

    def _chunk_buffer(self, dtype: torch.dtype) -> Tensor:
        rows, width = min(self._head.chunk_rows, len(self._hidden)), self._head.width
        stride = width + -width % _ROW_ALIGNMENT
        if stride % 1024 == 0:
            # Rows a multiple of 4 KiB apart share cache sets, which slows a CPU's first product by a tenth.
            stride += _ROW_ALIGNMENT
        return self._hidden.new_empty(rows, stride, dtype=dtype)[:, :width]

    def logits(self, rows: slice) -> Tensor:
        """Return float32 [R, width], valid until the next call."""
        logits = self._logits[: rows.stop - rows.start]
        for span in self._spans:
            _addmm_(logits[:, span], self._hidden[rows], self._weight[span].T, 0, self._head.scale)
        return logits

    def stats(self, rows: slice, logits: Tensor) -> Tensor:
        """Return this shard's part [4, S, R] of a `Softmax`."""
        head = self._head
        stats = (
            head.kernels.row_stats(logits, head.columns[rows]) if head.width else stats_of_no_columns(logits)
        )
        if head.kept is None:
            return stats[:, None]
        return torch.stack([stats, head.kept.stats(rows, logits, stats)], dim=1)

    def add_gradients(self, rows: slice, logits: Tensor, terms: Tensor) -> None:
        """Use up `logits` to add these rows' gradients. `terms` is from `Softmax.gradient_terms`."""
        head = self._head
        if not head.width:
            return
        d_logits = self._d_logits[: len(logits)]
        if head.kept is None:
            head.kernels.row_grad(logits, head.columns[rows], terms[:, 0].contiguous(), d_logits)
        else:
            outside, inside = head.kept.gradient(rows, logits, head.columns[rows], terms)
            head.kernels.row_grad(logits, head.columns[rows], outside, d_logits)
            d_logits[head.kept.places(rows)] = inside.to(d_logits.dtype)
        for span in self._spans:
            part = d_logits[:, span]
            if self.d_hidden is not None:
                _addmm_(self.d_hidden[rows], part, self._weight[span], min(span.start, 1), head.scale)
            if self._weight_sum is not None:
                beta = 0 if self._weight_sum is self.d_weight and rows.start == 0 else 1
                _addmm_(self._weight_sum[span], part.T, self._hidden[rows], beta, head.scale)


def _default_chunk_rows(weight: Tensor) -> int:
    if weight.is_cpu:
        return _CPU_CHUNK_ROWS
    return _GPU_CHUNK_ROWS * (2 if len(weight) <= _NARROW_SHARD else 1)


def _aligned_spans(weight: Tensor) -> list[slice]:
    """The weight's rows, with the odd few at the end of a vocabulary such as 50,257 apart on a GPU."""
    cut = 0 if weight.is_cpu else len(weight) - len(weight) % _CUBLAS_MULTIPLE
    return [span for span in (slice(0, cut), slice(cut, len(weight))) if span.stop > span.start]


def _addmm_(out: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> None:
    """out = beta * out + alpha * left @ right, summed in float32 and rounded only to `out`'s type."""
    if out.is_cuda and out.dtype != left.dtype:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=beta, alpha=alpha, out=out)
    elif out.is_cuda or left.dtype == torch.float32:
        out.addmm_(left, right, beta=beta, alpha=alpha)
    else:
        # Only CUDA has a half-precision product with a float32 result. copy_ onto itself does nothing.
        out.copy_(out.float().addmm_(left.float(), right.float(), beta=beta, alpha=alpha))
