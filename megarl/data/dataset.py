"""Several files as one numbered list of prompts."""

import bisect
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from megarl.config.data import DataConfig
from megarl.data.files import Prompt, PromptFile
from megarl.data.locations import find_files
from megarl.data.row_store import RowStore
from megarl.errors import MegarlError

MAX_EPOCH = 100_000_000


class PromptDataset:
    """The prompts of one epoch, numbered across all files and not yet shuffled.

    With weights, each location has its weight's share of the epoch. Every row comes at least once, so those
    of small locations repeat: `{a: 1, b: 1}` with 1,000 and 250 rows gives an epoch of 2,000, with each row
    of b four times.

    `fingerprint` changes if the rows or their shares do.
    """

    def __init__(
        self,
        locations: str | Sequence[str] | Mapping[str, float],
        data: DataConfig,
        store: RowStore | None = None,
    ) -> None:
        store = store or RowStore()
        names = [locations] if isinstance(locations, str) else list(locations)
        groups = [[PromptFile(path, data, store) for path in find_files(name)] for name in names]
        self.files = [file for group in groups for file in group]
        repeats = [1.0] * len(groups)
        if isinstance(locations, Mapping):
            rates = [w / sum(map(len, group)) for w, group in zip(locations.values(), groups, strict=True)]
            repeats = [rate / min(rates) for rate in rates]  # so that every row comes at least once
        sizes = [len(file) * times for group, times in zip(groups, repeats, strict=True) for file in group]
        if sum(sizes) > MAX_EPOCH:
            raise MegarlError(f"an epoch would have {sum(sizes):,.0f} prompts; the limit is {MAX_EPOCH:,}")
        self._starts = [0, *itertools.accumulate(map(round, sizes))]
        self.fingerprint = self.files[0].fingerprint
        if len(self.files) > 1:
            parts = repr([self._starts, [file.fingerprint for file in self.files]])
            self.fingerprint = hashlib.blake2b(parts.encode(), digest_size=16).hexdigest()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, row: int) -> Prompt:
        index = bisect.bisect_right(self._starts, row) - 1
        file, start, end = self.files[index], self._starts[index], self._starts[index + 1]
        prompt = file[(row - start) * len(file) // (end - start)]
        return replace(prompt, id=f"{file.path}:{prompt.id}") if len(self.files) > 1 else prompt


def training_prompts(data: DataConfig) -> PromptDataset:
    return PromptDataset(data.train, data)


def held_out_prompts(data: DataConfig) -> dict[str, PromptDataset]:
    """The sets of `data.eval`, by name. A set that is given no name has that of its file."""
    sets = data.eval or {}
    if not isinstance(sets, dict):
        locations = [sets] if isinstance(sets, str) else sets
        sets = {Path(name.removesuffix(".gz")).stem: name for name in locations}
        if len(sets) < len(locations):
            raise MegarlError("two of the files have the same name; give them as {name: path}")
    store = RowStore()
    paths = {name: each if isinstance(each, str) else each.path for name, each in sets.items()}
    return {name: PromptDataset(path, data, store) for name, path in paths.items()}
