"""The command line, as a user runs it."""

import json
import sys

import pytest
import torch

from octomoe.bench import shapes
from octomoe.cli import main

SMALL = ["--experts", "8", "--top-k", "2", "--hidden", "256", "--intermediate", "256"]


@pytest.fixture
def octomoe(monkeypatch, tmp_path, capsys):
    """Runs the command in an empty folder, and returns its exit status and its output."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["octomoe", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr()

    return run


def test_run(octomoe, monkeypatch, device):
    monkeypatch.setitem(shapes.SHAPES, "small", shapes.Shape("small", 8, 8, 2, 256, 256))
    status, output = octomoe("run", "--shape", "small", "--device", device)
    assert status == 0
    labels = [line.split()[0] for line in output.out.splitlines()]
    assert labels == ["layer", "device", "kernel", "error", "time", "limit"]


def test_bench_prints_a_table_and_writes_version_1(octomoe, tmp_path, device):
    status, output = octomoe(
        "bench", *SMALL, "--local-experts", "4", "--tokens", "1, 300", "--device", device
    )
    assert status == 0
    assert "custom, 300 tokens" in output.err
    assert output.out.count("custom") == 2

    (path,) = tmp_path.iterdir()
    document = json.loads(path.read_text())
    assert (path.name, document["format"], document["version"]) == (
        "octomoe-bench.json",
        "octomoe-bench",
        1,
    )
    assert document["machine"]["torch"] == torch.__version__
    cell = document["cells"][1]
    assert set(cell) == {
        "shape",
        "tokens",
        "precision",
        "touched_bytes",
        "operations",
        "read_us",
        "arithmetic_us",
        "ours",
        "peers",
    }
    assert cell["touched_bytes"] == 4 * 3 * 256 * 256 + 2 * 300 * 256 * 2
    assert cell["peers"]
    for timing in (cell["ours"], *cell["peers"]):
        assert timing["us"] > 0
        assert 0 < timing["error"] < 0.08  # The peers compute the same layer.


def test_bench_prints_json(octomoe, tmp_path):
    status, output = octomoe(
        "bench",
        *SMALL,
        "--tokens",
        "2",
        "--device",
        "cpu",
        "--no-peers",
        "--json",
        "--output",
        "r.json",
    )
    assert status == 0
    assert json.loads(output.out) == json.loads((tmp_path / "r.json").read_text())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "[red]x"], "shape is '[red]x'"),
        (["--device", "tpu"], "device is 'tpu'"),
        (["--device", "cuda:99"], "device is 'cuda:99'"),
        (["--tokens", "1,,2"], "tokens is '1,,2'"),
        (["--tokens", "0"], "tokens is '0'"),
        (["--hidden", "256"], "needs all of"),
        ([*SMALL, "--local-experts", "9"], "local_experts is 9"),
        ([*SMALL, "--scales", "row"], "scales is 'row'"),
        ([*SMALL, "--precision", "a4"], "precision is 'a4'"),
        (["--output", "missing/r.json"], "its folder is missing"),
    ],
)
def test_bad_arguments_get_one_line_and_write_nothing(octomoe, tmp_path, arguments, message):
    status, _ = octomoe("bench", *arguments)
    assert message in status
    assert not list(tmp_path.iterdir())
