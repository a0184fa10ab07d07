"""`octomoe quantize`: what it writes, copies, leaves out and refuses."""

import json
import os
import resource
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import octomoe as om
from models import edit_tensors, error_of, make_model
from octomoe.checkpoint import quantizing
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.storage import Storage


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


#: The options of each format, and the format that it loads as.
COMPRESSED = {
    "fp8": "fp8",
    "int8": "uint8",
    "int8 --group-size 32 --zero-points": "uint8",
    "int4": "int4",
    "int4 --group-size 128 --zero-points": "int4",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
}


@pytest.mark.parametrize("options", COMPRESSED)
def test_compressed_tensors_and_transformers_read_each_format(octomoe, tmp_path, options):
    ct = pytest.importorskip("compressed_tensors", reason="compressed-tensors is not installed")
    original = make_model("mixtral", num_local_experts=2)
    original.save_pretrained("in", max_shard_size="200kB")  # Gate and up are in different files.
    status, output = octomoe("quantize", "in", "out", "--format", *options.split())
    assert status == 0
    loaded, source = om.load("out", 1).experts, original.model.layers[1].mlp.experts
    down, exact = loaded.down, source.down_proj
    assert down.format == COMPRESSED[options]
    # What a column of down has gained, its row of up has lost.
    ups = loaded.gate_up[1].dequantize(), source.gate_up_proj.chunk(2, 1)[1]
    factors = ups[0].norm(dim=2) / ups[1].norm(dim=2)
    error = (down.dequantize() * factors[:, None] - exact).norm() / exact.norm()
    assert error < (0.12 if down.format.endswith("4") else 0.03)

    config = json.loads(Path("out/config.json").read_bytes())["quantization_config"]
    (scheme,) = ct.QuantizationConfig.model_validate(config).config_groups.values()
    tensors = {
        k: v for path in Path("out").glob("*.safetensors") for k, v in load_file(path).items()
    }
    module = "model.layers.1.block_sparse_moe.experts.1."
    own = {k.rpartition(".")[2]: v for k, v in tensors.items() if k.startswith(f"{module}w2.")}
    reader = ct.compressors.BaseCompressor.get_value_from_registry(scheme.format)
    # It gives four-bit floats in BF16.
    rtol = 2**-7 if "fp4" in options else 1e-6
    values = reader.decompress(own, scheme)["weight"].float()
    torch.testing.assert_close(values, down.dequantize()[1], rtol=rtol, atol=0)
    if options == "nvfp4":  # vLLM applies gate's to both.
        assert torch.equal(*(tensors[f"{module}{w}.weight_global_scale"] for w in ("w1", "w3")))

    try:
        theirs = AutoModelForCausalLM.from_pretrained("out").model.layers[1].mlp.experts.down_proj
        is_right = theirs.float().allclose(down.dequantize(), rtol=2**-7, atol=0)
    except RuntimeError:
        is_right = False
    assert is_right == ("warning" not in output.err)
    assert is_right or "zero-points" in options or options == "nvfp4"


@pytest.mark.parametrize("format", ["int4 --zero-points", "nvfp4", "mxfp4", "int8", "fp8"])
def test_the_gpu_writes_what_the_cpu_does(octomoe, cuda, format):
    make_model("mixtral", num_local_experts=2).bfloat16().save_pretrained("in")
    for device in (cuda, "cpu"):
        options = ("--device", device, "--format", *format.split())
        assert octomoe("quantize", "in", device, *options)[0] == 0
    assert Path("cuda/model.safetensors").read_bytes() == Path("cpu/model.safetensors").read_bytes()


def test_other_experts_are_kept_and_ignored(octomoe, tmp_path):
    make_model("mixtral", num_local_experts=2).save_pretrained("in")
    draft = "mtp.layers.0.mlp.experts.0.up_proj"
    edit_tensors(tmp_path / "in", lambda t: t.update({f"{draft}.weight": torch.ones(32, 32)}))
    assert octomoe("quantize", "in", "out", "--format", "int4")[0] == 0
    assert f"{draft}.weight" in load_file("out/model.safetensors")
    assert Storage(Files("out")).declared(draft).format == "bf16"
    assert Storage(Files("out")).declared().format == "int4"


_W2 = "model.layers.1.block_sparse_moe.experts.1.w2"


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ("int5", dict, "format is 'int5', but must be one of fp8_block, fp8, int8"),
        ("fp8_block --zero-points", dict, "fp8_block takes neither"),
        ("nvfp4 --zero-points", dict, "nvfp4 has none"),
        ("int4 --group-size 96", dict, "256 x 128, but compressed-tensors needs multiples of"),
        ("int4", lambda t: t.pop(f"{_W2}.weight"), f"no tensor {_W2}.weight"),
        ("nvfp4", lambda t: t[f"{_W2}.weight"][0].fill_(torch.inf), f"{_W2}.weight: it has NaN"),
        ("int4", lambda t: t.update({f"{_W2}.scale": torch.ones(1)}), "must not be quantised yet"),
        ("int4", lambda t: t.update({f"{_W2}.lora.weight": torch.ones(1)}), "cannot apply"),
    ],
)
def test_a_format_is_refused_with_its_cause(octomoe, tmp_path, options, change, message):
    make_model("mixtral", num_local_experts=2).save_pretrained("in")
    edit_tensors(tmp_path / "in", change)
    assert message in octomoe("quantize", "in", "out", "--format", *options.split())[0]
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
