"""The commands that take a checkpoint, and `info`."""

import json

import pytest

import octomoe as om
from models import edit_config, make_model
from octomoe import _native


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


def test_run_tries_a_format_on_real_weights(octomoe):
    make_model("qwen3_moe").bfloat16().save_pretrained("model")
    status, output = octomoe("run", "model", "--tokens", "20", "--format", "int4", "--json")
    (cell,) = json.loads(output.out)["cells"]
    assert (status, cell["shape"]["format"]) == (0, "int4")
    assert 0 < cell["ours"]["error"] < 0.01
