"""The commands that take a checkpoint, and `info`."""

import json
import signal

import pytest
import torch

import octomoe as om
from models import edit_config, edit_tensors, make_model
from octomoe import _native
from octomoe.checkpoint import quantizing


def test_info(octomoe):
    status, output = octomoe("info", "--json")
    facts = json.loads(output.out)
    assert (status, facts["octomoe"]) == (0, om.__version__)
    assert _native.cpu_isa() in facts["cpu"]
    assert ("cuda" in facts["built_for"]) == _native.built_with_cuda()
    assert [line.split()[0] for line in octomoe("info")[1].out.splitlines()] == list(facts)


@pytest.mark.parametrize(("family", "layer"), [("deepseek_v3", 1), ("deepseek_v4", 0)])
def test_run_takes_the_first_layer_with_experts(octomoe, device, family, layer):
    make_model(family).bfloat16().save_pretrained("model")
    status, output = octomoe("run", "model", "--tokens", "20", "--device", device, "--json")
    (cell,) = json.loads(output.out)["cells"]
    assert (status, cell["shape"]["name"]) == (0, f"model, layer {layer}")
    assert 0 < cell["ours"]["error"] < 0.01


def test_run_names_the_layers_that_there_are(octomoe):
    make_model("deepseek_v3").save_pretrained("model")
    assert octomoe("run", "model", "--layer", "5")[0].endswith("has a router in model: 1.")


def test_bench_needs_only_the_configuration(octomoe, tmp_path):
    name = r"[red]$\x$:smile:"
    make_model("qwen3_moe").config.save_pretrained(name)
    edit_config(tmp_path / name, quantization_config={"quant_method": "fp8"})
    files = ["--plot", "plot.svg", "--output", "r.json"]
    status, output = octomoe("bench", name, "--tokens", "2", "--no-peers", *files)
    assert status == 0
    assert name in output.out
    assert name in (tmp_path / "plot.svg").read_text()
    shape = json.loads((tmp_path / "r.json").read_text())["cells"][0]["shape"]
    assert list(shape.values()) == [name, 8, 8, 2, 256, 128, "tensor", "fp8", False]


def test_quantize(octomoe, tmp_path, device):
    make_model("mixtral").save_pretrained("in", max_shard_size="2MB")
    (tmp_path / "in/tokenizer.json").write_text("{}")
    (tmp_path / "in/pytorch_model.bin").touch()
    status, output = octomoe("quantize", "in", "out", "--json", "--device", device)
    assert (status, json.loads(output.out)["quantized_tensors"]) == (0, 2 * 8 * 3)
    assert "100%" in output.err
    before, after = ({path.name for path in (tmp_path / name).iterdir()} for name in ("in", "out"))
    assert after == before - {"pytorch_model.bin"}
    assert om.load("out", 0).experts.down.format == "fp8"
    assert "must not exist yet" in octomoe("quantize", "in", "out")[0]
    assert "must not be quantised yet" in octomoe("quantize", "out", "again")[0]


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_quantize_leaves_nothing(octomoe, tmp_path, monkeypatch, interruption):
    make_model("mixtral").save_pretrained("in", max_shard_size="2MB")
    save = quantizing.save_file

    def save_and_stop(*arguments, **options):
        save(*arguments, **options)
        signal.raise_signal(interruption)

    monkeypatch.setattr(quantizing, "save_file", save_and_stop)
    before = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # A background job ignores it.
    try:
        assert octomoe("quantize", "in", "out")[0] != 0
    finally:
        signal.signal(signal.SIGINT, before)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_quantize_refuses_what_it_cannot_write(octomoe, tmp_path):
    make_model("gpt_oss").save_pretrained("biased")
    assert "transformers cannot load as block FP8" in octomoe("quantize", "biased", "out")[0]
    make_model("mixtral", intermediate_size=96).save_pretrained("odd")
    assert (
        "256 x 96, but transformers needs multiples of 128" in octomoe("quantize", "odd", "out")[0]
    )
    make_model("mixtral").save_pretrained("spoilt")
    name = "model.layers.1.block_sparse_moe.experts.3.w2.weight"
    edit_tensors(tmp_path / "spoilt", lambda tensors: tensors[name][0].fill_(torch.nan))
    assert f"{name}: it has NaN" in octomoe("quantize", "spoilt", "out")[0]
    assert not list(tmp_path.glob("*out*"))
