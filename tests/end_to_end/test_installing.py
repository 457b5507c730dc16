"""megarl works when installed in a new environment, away from its checkout."""

import subprocess
import sys

import pytest

from tests.support.runs import ROOT, Command, read_lines

pytestmark = [pytest.mark.engines, pytest.mark.slow, pytest.mark.timeout(3600)]
UV = [sys.executable, "-m", "uv"]


def wheel(folder):
    subprocess.run([*UV, "build", "--wheel", "--out-dir", folder, ROOT], check=True)
    return f"megarl[cpu] @ {next(folder.glob('*.whl')).as_uri()}"


def git_url(_):
    return f"megarl[cpu] @ git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_setup_and_then_the_tiny_recipe(tmp_path, source, user_cache):
    venv, cache = tmp_path / "venv", {"UV_CACHE_DIR": str(user_cache / "uv"), "PYTHONPATH": ""}
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    install = [*UV, "pip", "install", "--compile-bytecode", "--python", venv / "bin/python", source(tmp_path)]
    for arguments in (
        install,
        [venv / "bin/megarl", "setup"],
        [venv / "bin/megarl", "train", "tiny", "run.steps=2"],
    ):
        with Command(arguments, tmp_path / "console.txt", **cache) as command:
            command.succeed()
    assert [line["step"] for line in read_lines(tmp_path / "runs/tiny/metrics.jsonl")] == [0, 1, 2]
