"""`octomoe quantize`: what it writes, copies, leaves out and refuses."""

import json
import os
import resource
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import octomoe as om
from models import edit_tensors, error_of, make_model
from octomoe.checkpoint import quantizing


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


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_quantize_leaves_nothing(octomoe, tmp_path, monkeypatch, interruption):
    make_model("mixtral").save_pretrained("in", max_shard_size="2MB")
    save = quantizing.save_file

    def save_and_stop(*arguments, **options):
        save(*arguments, **options)
        signal.raise_signal(interruption)

    monkeypatch.setattr(quantizing, "save_file", save_and_stop)
    before = signal.signal(interruption, signal.SIG_DFL)  # A background job may ignore it.
    try:
        assert octomoe("quantize", "in", "out")[0] != 0
    finally:
        signal.signal(interruption, before)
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


def test_all_else_is_copied_or_named(octomoe, tmp_path):
    make_model("mixtral").save_pretrained(source := tmp_path / "in", max_shard_size="2MB")
    kept = ["templates/tool.jinja", "mtp.safetensors", "adapter_model.safetensors", ".env"]
    left = ["pytorch_model.bin", ".git/config", "original/params.json"]
    for name in kept + left:
        (source / name).parent.mkdir(exist_ok=True)
        save_file({"w": torch.rand(2)}, source / name)
    (tmp_path / "secret").touch()
    (source / "link").symlink_to(tmp_path / "secret")
    shard = min(source.glob("model-*"))
    unindexed = {"v_head.weight": torch.ones(2, 2)}
    save_file({name: t.clone() for name, t in load_file(shard).items()} | unindexed, shard)

    status, output = octomoe("quantize", "in", "out", "--json")
    said = json.loads(output.out)["left_out"]
    assert (status, set(said)) == (0, {"pytorch_model.bin", ".git/", "original/", "link"})
    assert all(Path("out", name).read_bytes() == (source / name).read_bytes() for name in kept)
    assert load_file(Path("out", shard.name))["v_head.weight"].tolist() == [[1, 1], [1, 1]]


def test_no_file_gets_more_readers_and_new_ones_follow_the_umask(octomoe, tmp_path):
    make_model("mixtral").save_pretrained(source := tmp_path / "in")
    (source / "private").mkdir()
    modes = {".env": 0o600, "private/key": 0o644, "private": 0o700, "run.sh": 0o755, ".": 0o750}
    for name, mode in modes.items():
        (source / name).touch()
        (source / name).chmod(mode)
    before = os.umask(0o022)
    try:
        assert octomoe("quantize", "in", "out")[0] == 0
    finally:
        os.umask(before)
    modes["model.safetensors"] = 0o644
    assert {name: Path("out", name).stat().st_mode & 0o777 for name in modes} == modes


def test_a_full_disk_is_one_line_and_leaves_nothing(octomoe, tmp_path):
    make_model("mixtral").save_pretrained("in")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        status, _ = octomoe("quantize", "in", "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "out/model.safetensors cannot be written" in status
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_checkpoint_of_the_first_release():
    folder = Path(__file__).parent / "stored/quantized"
    stored = load_file(folder / "result.safetensors")
    layer, x = om.load(folder, 0), stored["x"]
    assert error_of(om.reference(layer.experts, x, *layer.route(x)), stored["y"]) < 1e-5
