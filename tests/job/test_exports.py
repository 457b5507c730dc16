"""Which models `exports/` keeps, across restarts."""

import json
from types import SimpleNamespace

import pytest

from megarl.config.schema import ExportConfig
from megarl.job.exports import Exports

ONE_RANK = SimpleNamespace(run_on_rank0=lambda action: action(), broadcast=lambda value: value)


def start(folder, best):
    def write(dest, record):
        dest.mkdir(exist_ok=True)
        (dest / "export.json").write_text(json.dumps(record))

    return Exports(ExportConfig(best=best), folder, ONE_RANK, write)


@pytest.mark.parametrize(("best", "step"), [("eval/reward", 2), ("-eval/reward", 3), ("eval/loss", 3)])
def test_the_best_survives_restarts_and_kills_between_its_two_renames(tmp_path, best, step):
    for number, value in enumerate([0.5, 0.9, 0.1, float("nan"), 0.9, 0.4], start=1):
        exports = start(tmp_path, best)
        exports.offer(number, {"train/other": 9})
        exports.offer(number, {best.lstrip("-"): value})
        (tmp_path / "best").rename(tmp_path / "best.earlier")
        (tmp_path / "best.partial").mkdir()
    start(tmp_path, best)
    assert [path.name for path in tmp_path.iterdir()] == ["best"]
    assert json.loads((tmp_path / "best/export.json").read_text())["step"] == step
