"""The command line, as a user runs it."""

import json
from xml.etree import ElementTree

import pytest
import torch

from octomoe.bench import data, shapes

SMALL = ["--experts", "8", "--top-k", "2", "--hidden", "256", "--intermediate", "256"]


def test_run(octomoe, monkeypatch, device):
    monkeypatch.setitem(shapes.SHAPES, "small", shapes.Shape("small", 8, 8, 2, 256, 256))
    status, output = octomoe("run", "--shape", "small", "--device", device)
    assert status == 0
    labels = [line.split()[0] for line in output.out.splitlines()]
    assert labels == ["layer", "device", "kernel", "error", "time", "limit"]


def test_bench_prints_a_table_and_writes_version_1(octomoe, tmp_path, device):
    layer = [*SMALL, "--local-experts", "4", "--tokens", "1, 300"]
    status, output = octomoe("bench", *layer, "--device", device, "--output", "r.json")
    assert status == 0
    assert "custom, 300 tokens" in output.err
    assert output.out.count("custom") == 2

    (path,) = tmp_path.iterdir()
    document = json.loads(path.read_text())
    assert (path.name, document["format"], document["version"]) == ("r.json", "octomoe-bench", 1)
    assert document["machine"]["torch"] == torch.__version__
    cell = document["cells"][1]
    assert set(cell) == {
        "shape",
        "tokens",
        "routing",
        "from_logits",
        "precision",
        "asked_precision",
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


def test_the_default_layers_and_the_older_names():
    formats = [shapes.named(name).format for name in shapes.DEFAULT_SHAPES["cuda"]]
    assert formats == ["fp8", "fp8", "fp8", "mxfp4", "mxfp4", "int4", "nvfp4"]
    for name in ("mixtral-tp2", "mixtral22-tp2", "kimi-k2-tp8", "qwen3-30b"):
        assert shapes.named(name).format == "fp8"


def test_bench_takes_each_precision_that_a_layer_has(octomoe, monkeypatch, device):
    for format in ("int4", "bf16"):
        shape = shapes.Shape(format, 8, 8, 2, 256, 256, format=format)
        monkeypatch.setitem(shapes.SHAPES, format, shape)
    options = ["--tokens", "300", "--device", device, "--precision", "a16,a8", "--no-peers"]
    _, output = octomoe("bench", "--shape", "int4", "--shape", "bf16", *options, "--json")
    cells = json.loads(output.out)["cells"]
    found = [(cell["shape"]["name"], cell["asked_precision"], cell["precision"]) for cell in cells]
    assert found == [("int4", "a16", "a16"), ("int4", "a8", "a8"), ("bf16", "a16", "a16")]
    assert "bf16 is left out: " in output.err


def test_bench_times_a_whole_block_or_batch_invariance(octomoe, device):
    def cell_with(option):
        options = ["--tokens", "1", "--device", device, "--no-peers", "--json", option]
        return json.loads(octomoe("bench", *SMALL, *options)[1].out)["cells"][0]

    block, alone = cell_with("--block"), cell_with("--invariant")
    assert block["operations"] == alone["operations"] * 3 / 2  # Two routed experts, and the shared.
    assert block["ours"]["error"] < 0.01
    (peer,) = alone["peers"]
    assert peer["name"] == "octomoe batch_invariant"
    assert peer["error"] < 0.01
    assert "--block takes no" in octomoe("bench", *SMALL, "--block", "--routing", "zipf")[0]


def test_bench_writes_no_file_unasked(octomoe, tmp_path):
    status, _ = octomoe("bench", *SMALL, "--tokens", "1", "--device", "cpu", "--no-peers")
    assert status == 0
    assert not list(tmp_path.iterdir())


def test_bench_from_logits_with_skew(octomoe, device):
    status, output = octomoe(
        "bench",
        *SMALL,
        "--tokens",
        "40",
        "--device",
        device,
        "--routing",
        "zipf",
        "--from-logits",
        "--json",
    )
    assert status == 0
    (cell,) = json.loads(output.out)["cells"]
    assert (cell["routing"], cell["from_logits"]) == ("zipf", True)
    assert all(0 < timing["error"] < 0.08 for timing in (cell["ours"], *cell["peers"]))


def test_bench_names_the_peers_that_it_leaves_out(octomoe, monkeypatch):
    monkeypatch.setattr("importlib.metadata.packages_distributions", dict)
    status, output = octomoe("bench", *SMALL, "--tokens", "2", "--device", "cpu", "--against")
    assert status == 0
    assert "not installed: vllm, sglang\n" in output.err
    assert "expert_loop" in output.out


def test_bench_draws_a_plot(octomoe, tmp_path):
    pytest.importorskip("matplotlib")
    status, _ = octomoe("bench", *SMALL, "--tokens", "4,1", "--device", "cpu", "--plot", "r.svg")
    assert status == 0
    labels = {element.text for element in ElementTree.parse(tmp_path / "r.svg").iter()}
    assert {"custom", "octomoe", "expert_loop", "time / floor"} <= labels


@pytest.mark.parametrize(
    ("routing", "shares"),
    [("uniform", [1, 1, 1, 1]), ("zipf", [1, 1 / 2, 1 / 3, 1 / 4]), ("hot", [1, 0, 0, 0])],
)
def test_every_rank_has_the_same_skew(routing, shares):
    shape = shapes.Shape("two ranks", 8, 4, 1, 1, 1)
    ids = data.random_inputs(shape, 40_000, torch.device("cpu"), routing).ids
    expected = torch.tensor(shares * 2) / sum(shares * 2)
    # Four standard deviations of the largest share.
    assert torch.allclose(ids.flatten().bincount(minlength=8) / len(ids), expected, atol=0.01)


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
        ([*SMALL, "--precision", "a8", "--format", "bf16"], 'precision is "a8"'),
        (["--against", "--backends", "auto,x"], "backends is 'auto,x'"),
        (["--backends", "auto"], "only --against takes it"),
        (["--quick"], "only --engine takes it"),
        (["--routing", "even"], "routing is 'even'"),
        (["--plot", "r.txt"], "must end in .png or .svg"),
        (["--plot", "missing/r.png"], "plot is 'missing/r.png'"),
        (["--output", "missing/r.json"], "its folder is missing"),
    ],
)
def test_bad_arguments_get_one_line_and_write_nothing(octomoe, tmp_path, arguments, message):
    status, _ = octomoe("bench", *arguments)
    assert message in status
    assert not list(tmp_path.iterdir())


def test_tune_writes_a_file_that_the_layer_loads(octomoe, monkeypatch, tmp_path, cuda):
    status, output = octomoe("tune", *SMALL, "--tokens", "1,600", "--json")
    assert status == 0
    report = json.loads(output.out)
    (path,) = (tmp_path / "octomoe-tuning").iterdir()
    assert json.loads(path.read_text())["entries"] == [row["entry"] for row in report]
    assert [row["entry"]["tokens"] for row in report] == [1, 600]

    path.write_text("{")
    monkeypatch.setenv("OCTOMOE_TUNING_DIR", str(path.parent))
    status, _ = octomoe("bench", *SMALL)
    assert path.name in status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "tune needs --shape"),
        ([*SMALL, "--device", "cpu"], "must be a GPU"),
        ([*SMALL, "--tokens", "99999999"], "must be at most"),
    ],
)
def test_tune_refuses(octomoe, tmp_path, arguments, message):
    status, _ = octomoe("tune", *arguments)
    assert message in status
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("format", "weight_bytes"),
    [("bf16", 2), ("int8", 1), ("int4", 9 / 16), ("mxfp4", 17 / 32), ("nvfp4", 9 / 16)],
)
def test_bench_in_another_format(octomoe, device, format, weight_bytes):
    status, output = octomoe(
        "bench", *SMALL, "--tokens", "300", "--device", device, "--format", format, "--json"
    )
    assert status == 0
    (cell,) = json.loads(output.out)["cells"]
    assert cell["shape"]["format"] == format
    assert cell["touched_bytes"] == 8 * 3 * 256 * 256 * weight_bytes + 2 * 300 * 256 * 2
    assert all(0 < timing["error"] < 0.03 for timing in (cell["ours"], *cell["peers"]))
