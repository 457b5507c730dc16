"""Writing the learner's weights as a Hugging Face folder."""

import filecmp
import itertools
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from megarl.cluster.peers import Peers
from megarl.errors import MegarlError
from megarl.models import Architecture
from megarl.models.assets import copy_assets
from megarl.models.boxes import Box, Shard
from megarl.storage.atomic import write_atomically
from megarl.weights.flat import raw_bytes
from megarl.weights.formats import safetensors
from megarl.weights.formats.safetensors import BUCKETS_PER_FILE, ITEMSIZE, TensorSpec
from megarl.weights.gather import Gather
from megarl.weights.inventory import Inventory
from megarl.weights.plan import buckets, split
from megarl.weights.stored import StoredWeights

RECORD = "export.json"
# The files that belong to one export, and go with it.
_WEIGHT_FILE = re.compile(r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|export\.json")


def export_model(
    source: Path,
    dest: Path,
    architecture: Architecture,
    shards: Sequence[Shard],
    group: dist.ProcessGroup,
    *,
    bucket_bytes: int = 256 << 20,
    record: Mapping[str, float] | None = None,
) -> None:
    """Write the ranks' shards to `dest` as a model that transformers loads. Collective.

    The folder `source` gives the config, the tokenizer and any tensors that are not trained. A `record`,
    such as the step, is written into the model's folder.
    """
    ranks = Peers(group)
    inventory = Inventory.collect(ranks, architecture, shards)
    dest = dest.resolve()  # it may be a link to a larger disk
    draft = dest.with_name(f"{dest.name}.partial")
    carries = architecture.mtp_layers or architecture.carried
    stored = StoredWeights(source, architecture) if carries else None
    FolderWriter(ranks, inventory, bucket_bytes, untrained=stored).write(source, draft, shards, durable=True)
    if record:
        write_on_rank0(ranks, dest, lambda: write_atomically(draft / RECORD, json.dumps(record).encode()))
    write_on_rank0(ranks, dest, lambda: replace_folder(dest, draft))


class FolderWriter:
    """Writes the learner's weights as safetensors files, holding one bucket at a time on each rank.

    The files are dealt out to the ranks, and each rank gathers what its own files hold. So every file has
    one writer, as network file systems require. A slab is a run of a tensor's rows that fits a bucket.
    """

    def __init__(
        self,
        ranks: Peers,
        inventory: Inventory,
        bucket_bytes: int,
        *,
        copies: Mapping[str, str] = {},
        untrained: StoredWeights | None = None,
    ) -> None:
        """Plan the files.

        `copies` maps further names to the learner's tensors that are also written under them. `untrained`
        supplies the tensors that the learner does not hold, such as a vision tower.
        """
        self._ranks, self._inventory, self._bucket_bytes = ranks, inventory, bucket_bytes
        self._copies, self._untrained = copies, untrained
        entries = list(inventory.tensors.values())
        entries += [inventory.tensors[original]._replace(name=name) for name, original in copies.items()]
        if untrained:
            carried = untrained.carried
            entries += [TensorSpec(name, untrained.dtype(name), shape) for name, shape in carried.items()]
        self._files = safetensors.lay_out(entries, BUCKETS_PER_FILE * bucket_bytes)
        self._mine = list(self._files)[ranks.rank :: ranks.size]
        wanted: dict[int, list[list[Box]]] = defaultdict(list)
        for number, entries in enumerate(self._files.values()):
            slabs = (slab for entry in entries for slab in self._slabs(entry))
            trained = (slab for slab in slabs if slab.name in inventory.tensors)
            wanted[number % ranks.size] += buckets(trained, self._nbytes, bucket_bytes)
        self._gather = Gather(ranks, inventory, wanted)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entries in self._files.values() for entry in entries)

    def write(self, source: Path, folder: Path, shards: Sequence[Shard], *, durable: bool) -> None:
        """Write `folder`, replacing it, and flush it to disk if `durable`. Collective.

        If any rank fails, all raise and the folder is removed.
        """
        ranks = self._ranks
        write_on_rank0(ranks, folder, lambda: self._begin(source, folder))
        gathered = itertools.chain.from_iterable(self._gather.run(shards))
        problem = _problem_of(lambda: self._write_files(folder, gathered, durable), folder)
        for _ in gathered:  # the other ranks still need this one's boxes, even if it has failed
            pass
        try:
            ranks.raise_any(problem)
        except MegarlError:
            if ranks.is_rank0:
                shutil.rmtree(folder, ignore_errors=True)
            raise

    def _begin(self, source: Path, folder: Path) -> None:
        if folder.exists():
            shutil.rmtree(folder)
        copy_assets(source, folder, dtype=self._inventory.dtype)
        for name, content in safetensors.index_files(self._files).items():
            write_atomically(folder / name, content)

    def _write_files(self, folder: Path, gathered: Iterator[torch.Tensor], durable: bool) -> None:
        for name in self._mine:
            with (folder / name).open("wb") as stream:
                stream.write(safetensors.header(self._files[name]))
                for entry in self._files[name]:
                    for slab in self._slabs(entry):
                        stream.write(raw_bytes(self._values(slab, entry, gathered)))
                if durable:
                    stream.flush()
                    os.fsync(stream.fileno())

    def _values(self, slab: Box, entry: TensorSpec, gathered: Iterator[torch.Tensor]) -> torch.Tensor:
        if self._untrained is None or slab.name in self._inventory.tensors:
            return next(gathered)
        values = torch.empty(slab.shape, dtype=getattr(torch, entry.dtype))
        self._untrained.fill([Shard(slab, values)])
        return values

    def _slabs(self, entry: TensorSpec) -> Iterator[Box]:
        whole = Box.whole(self._copies.get(entry.name, entry.name), entry.shape)
        return split(whole, self._bucket_bytes // ITEMSIZE[entry.dtype])

    def _nbytes(self, box: Box) -> int:
        return box.numel * ITEMSIZE[self._inventory.tensors[box.name].dtype]


def write_on_rank0(ranks: Peers, folder: Path, action: Callable[[], None]) -> None:
    """Run `action` on rank 0, and raise on every rank if it fails."""
    ranks.raise_any(_problem_of(action, folder) if ranks.is_rank0 else None)


def _problem_of(action: Callable[[], None], folder: Path) -> str | None:
    """Run `action`, and return its failure as a message that can be sent to the other ranks."""
    try:
        action()
    except (OSError, MegarlError) as error:
        return f"cannot write {folder}: {error}"
    return None


def replace_folder(dest: Path, draft: Path) -> None:
    """Move `draft` to `dest` by renames alone, so that a kill at any moment leaves a whole model."""
    earlier = dest.with_name(f"{dest.name}.earlier")
    if dest.exists():
        _retire(earlier, dest)  # if a killed export has left one
        dest.rename(earlier)
    draft.rename(dest)
    _retire(earlier, dest)


def _retire(earlier: Path, dest: Path) -> None:
    """Delete an earlier export's weights, and move what the user has added to it or edited into `dest`.

    A file whose name is taken there becomes `NAME.earlier-1`, unless the two are the same.
    """
    if not earlier.exists():
        return
    for file in list(earlier.iterdir()):
        target = dest / file.name
        if _WEIGHT_FILE.fullmatch(file.name) or (target.exists() and _same(file, target)):
            continue
        names = itertools.chain([target], (dest / f"{file.name}.earlier-{n}" for n in itertools.count(1)))
        file.rename(next(name for name in names if not os.path.lexists(name)))
    shutil.rmtree(earlier)


def _same(old: Path, new: Path) -> bool:
    """Whether `new` is a copy of the file `old`, or has a copy of everything in the folder `old`."""
    if old.is_dir() and new.is_dir():
        return all(_same(entry, new / entry.name) for entry in old.iterdir())
    return old.is_file() and new.is_file() and filecmp.cmp(old, new, shallow=False)
