"""Running a conversion so that it can be resumed after a kill, and divided among several processes.

conversion.json is written first, and identifies the source and the options. The weight files follow, each
atomically, so any that exists is whole and is skipped next time. config.json comes last, so that nothing
takes an unfinished folder for a model.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Protocol

from rich.progress import Progress

from megarl.errors import MegarlError, abbreviate
from megarl.models import Architecture, read_architecture
from megarl.models.assets import CONFIG, copy_assets
from megarl.models.boxes import Box
from megarl.storage.atomic import UNFINISHED, atomic_file, remove_drafts, write_atomically
from megarl.weights.convert.reader import SlabReader
from megarl.weights.convert.to_hf import HuggingFaceFiles
from megarl.weights.convert.to_megatron import MegatronFiles
from megarl.weights.formats.chunks import FLOATS
from megarl.weights.source import CONVERSION
from megarl.weights.stored import StoredWeights

_FORMAT = 1


class OutputFiles(Protocol):
    """The result's weight files. Their names and contents follow from the source and the options alone."""

    kind: str  # what the result is, in words, for the report
    sizes: dict[str, int]  # bytes of weights, by file name

    def write(self, name: str, stream: BinaryIO) -> Iterator[int]:
        """Write one weight file, yielding counts of bytes for the progress bar."""

    def index(self) -> dict[str, bytes]:
        """The small files that tie the weight files together."""


class Conversion:
    """Converts a Hugging Face model to a Megatron checkpoint, or back, whichever `source` calls for."""

    def __init__(self, source: Path, dest: Path, bucket_bytes: int, dtype: str | None) -> None:
        self._source, self._dest, self._bucket_bytes, self._dtype = source, dest, bucket_bytes, dtype
        self._architecture = architecture = read_architecture(source)
        self._weights = weights = StoredWeights(source, architecture)
        dtypes = {name: weights.dtype(name) for name in weights.shapes}
        if dtype:
            kept = _keep_their_precision(dtypes, architecture)
            dtypes |= {name: dtype for name in dtypes if dtypes[name] in FLOATS and name not in kept}
        self._files: OutputFiles = (
            HuggingFaceFiles(weights, dtypes, bucket_bytes)
            if weights.catalog.megatron
            else MegatronFiles(weights, dtypes, bucket_bytes, architecture)
        )

    def run(self, bar: Progress, task: int, tasks: int, verify: bool) -> list[str]:
        """Write the files of part `task` of `tasks`, and return the lines of a report.

        The process that then finds every file present also finishes the folder.
        """
        dest, sizes = self._dest, self._files.sizes
        try:
            self._claim(may_be_finished=verify or tasks > 1)
            share = list(sizes)[task::tasks]
            self._write([name for name in share if not (dest / name).exists()], bar)
            if missing := [name for name in sizes if not (dest / name).exists()]:
                return [
                    f"Part {task}/{tasks} is done. {dest} still lacks {len(missing)} files from other parts."
                ]
            self._finish(bar, verify)
        except OSError as error:
            raise MegarlError(f"cannot write {dest}: {error}. The same command again resumes") from error
        return self._report(verify)

    def _claim(self, may_be_finished: bool) -> None:
        """Take the destination if it is empty or holds this very conversion, and refuse it otherwise."""
        dest, record = self._dest, self._record()
        dest.mkdir(parents=True, exist_ok=True)
        found = sorted(file.name for file in dest.iterdir() if not file.name.endswith(UNFINISHED))
        if not found:
            write_atomically(dest / CONVERSION, record)
        elif CONVERSION not in found or (CONFIG in found and not may_be_finished):
            raise MegarlError(f"{dest} is not empty: it holds {abbreviate(found)}")
        elif (dest / CONVERSION).read_bytes() != record:
            raise MegarlError(
                f"{dest} is not empty: it holds a conversion of other files, or with other options. "
                f"Remove it, or give the options in its {CONVERSION}"
            )

    def _record(self) -> bytes:
        """The content of conversion.json. The source is known by its files' names, sizes and times."""
        tensors = self._weights.catalog.tensors.values()
        files = sorted(
            {chunk.file for tensor in tensors for chunk in tensor.chunks} | {self._source / CONFIG}
        )
        stamps = [(file.name, file.stat().st_size, int(file.stat().st_mtime)) for file in files]
        record = {
            "format": _FORMAT,
            "source": hashlib.sha256(json.dumps(stamps).encode()).hexdigest(),
            "bucket_mb": self._bucket_bytes / 2**20,
            "dtype": self._dtype,
            "untrained": sorted(self._weights.catalog.untrained),
        }
        return json.dumps(record, indent=2).encode() + b"\n"

    def _write(self, names: list[str], bar: Progress) -> None:
        row = bar.add_task(
            "Converting", total=sum(self._files.sizes[name] for name in names), visible=bool(names)
        )
        for name in names:
            remove_drafts(self._dest / name)
            with atomic_file(self._dest / name) as stream:
                for nbytes in self._files.write(name, stream):
                    bar.advance(row, nbytes)

    def _finish(self, bar: Progress, verify: bool) -> None:
        """Write the index, verify if asked, and last copy the tokenizer and the config."""
        dest, finished = self._dest, (self._dest / CONFIG).exists()
        index = {} if finished else self._files.index()
        for name, content in index.items():
            write_atomically(dest / name, content)
        if verify:
            row = bar.add_task("Verifying", total=sum(self._files.sizes.values()))
            try:
                result = StoredWeights(dest, self._architecture)
                for nbytes in _compare(self._weights, result, self._bucket_bytes):
                    bar.advance(row, nbytes)
            except MegarlError as error:
                for name in index:  # with its index, Megatron would take the folder for complete
                    (dest / name).unlink(missing_ok=True)
                raise MegarlError(
                    f"{dest} failed verification: {error}. Remove it and convert again"
                ) from None
        if not finished:
            copy_assets(self._source, dest, dtype=self._dtype)

    def _report(self, verified: bool) -> list[str]:
        catalog, size = self._weights.catalog, sum(self._files.sizes.values())
        lines = [f"{self._dest} is {self._files.kind} of {size / 1e6:,.1f} MB."]
        if catalog.scales:
            lines.append(f"Dequantised {len(catalog.scales)} tensors from FP8.")
        if catalog.mxfp4:
            lines.append(f"Dequantised {len(catalog.mxfp4)} tensors from MXFP4.")
        if catalog.untrained:
            names = abbreviate(sorted(catalog.untrained))
            lines.append(f"Carried along, though megarl does not train them: {names} (see {CONVERSION}).")
        extra_layer = self._architecture.names.layer(self._architecture.num_layers)
        holds_extra_layer = any(name.startswith(extra_layer) for name in catalog.untrained)
        if self._architecture.mtp_layers and not holds_extra_layer:
            lines.append(f"{CONFIG} names layers for multi-token prediction, which the source does not hold.")
        if verified:
            lines.append("Every tensor equals the source's.")
        return lines


def _keep_their_precision(names: Iterable[str], architecture: Architecture) -> set[str]:
    """The tensors that keep their stored type whatever dtype is asked for.

    Untrained layers have such tensors too, and no layouts, so theirs are known by name.
    """
    return architecture.own_dtypes.keys() | {
        name for name in names if name.endswith(("e_score_correction_bias", "inv_freq"))
    }


def _compare(source: StoredWeights, result: StoredWeights, bucket_bytes: int) -> Iterator[int]:
    """Raise unless the result equals the source, cast to its types, bit for bit. Yields counts of bytes."""
    if differing := sorted({name for name, _ in source.shapes.items() ^ result.shapes.items()}):
        raise MegarlError(f"the result and the source do not both hold {abbreviate(differing)} in one shape")
    readers = SlabReader(source, bucket_bytes // 2), SlabReader(result, bucket_bytes // 2)
    for name, shape in source.shapes.items():
        streams = (reader.read(Box.whole(name, shape), result.dtype(name)) for reader in readers)
        for expected, found in zip(*streams, strict=True):
            if expected.tobytes() != found.tobytes():
                raise MegarlError(f"{name} differs between the result and the source")
            yield found.nbytes
