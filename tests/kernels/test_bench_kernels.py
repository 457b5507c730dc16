import importlib.util
import sys

import pytest
import torch

from tools import bench_kernels

TINY = "--tokens 24 --hidden 8 --vocab 50 --elements 5000 --chunks 16 --rounds 1"


@pytest.fixture
def bench(monkeypatch, capsys):
    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["bench_kernels.py", *f"{arguments} {TINY}".split()])
        bench_kernels.main()
        return capsys.readouterr().out

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_part_prints_its_table(bench, device):
    output = bench(f"--device {device} --peers")
    for row in (
        "linear_token_loss",
        "naive",
        "three products, chunk 16",
        "sets of 50",
        "240 tokens",
        "sum_of_squares",
    ):
        assert f"\n| {row}" in output


def test_variant_that_does_other_work_is_refused(bench, monkeypatch):
    naive = bench_kernels.naive_head
    monkeypatch.setattr(bench_kernels, "naive_head", lambda *inputs: naive(*inputs[:3], 1.0))
    with pytest.raises(SystemExit, match="naive differs"):
        bench("head --peers")


def test_missing_peer_says_how_to_install_it(bench, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match=r"verl is not installed\. Run `pip install"):
        bench("head --peers verl")
