"""Checkpoints that are damaged, hostile or on the Hub."""

import json
import re
import shutil

import huggingface_hub
import pytest
import torch

import octomoe as om
from models import HIDDEN, edit_config, edit_tensors, make_model

INDEX = "model.safetensors.index.json"
DOWN = "model.layers.1.mlp.experts.5.down_proj.weight"


@pytest.fixture(scope="module")
def model():
    return make_model("deepseek_v3")


@pytest.fixture
def whole(model, tmp_path):
    model.save_pretrained(tmp_path / "whole")
    return tmp_path / "whole"


@pytest.fixture
def sharded(model, tmp_path):
    model.save_pretrained(tmp_path / "sharded", max_shard_size="300KB")
    return tmp_path / "sharded"


def shards_of(folder):
    return json.loads((folder / INDEX).read_text())["weight_map"]


def refused(folder, *parts):
    with pytest.raises(ValueError, match=".*".join(re.escape(str(part)) for part in parts)):
        om.load(folder, 1)


def assert_same(first, second):
    x = torch.randn(20, HIDDEN)
    assert torch.equal(om.load(first, 1)(x), om.load(second, 1)(x))


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file(sharded, kept):
    path = sharded / shards_of(sharded)[DOWN]
    path.write_bytes(path.read_bytes()[:kept])
    refused(sharded, path, "truncated")


def test_a_missing_shard_matters_only_to_its_experts(sharded):
    shards = shards_of(sharded) | {DOWN: "lost.safetensors"}
    (sharded / INDEX).write_text(json.dumps({"weight_map": shards}))
    refused(sharded, sharded / "lost.safetensors", "is missing")
    assert om.load(sharded, 1, experts=range(1, 5)).experts.first_expert == 1


@pytest.mark.parametrize(
    "name",
    [
        DOWN,
        "model.layers.1.mlp.gate.e_score_correction_bias",
        "model.layers.1.mlp.shared_experts.up_proj.weight",
    ],
)
def test_a_missing_tensor(whole, name):
    edit_tensors(whole, lambda tensors: tensors.pop(name))
    refused(whole, whole, f"has no tensor {name}")


def test_the_shards_say_what_they_hold_whatever_the_index_does(whole, sharded):
    shards = shards_of(sharded)
    shards[DOWN.replace("weight", "weight_packed")] = shards.pop(DOWN)
    shards[DOWN.replace("down", "up")] = shards["lm_head.weight"]
    (sharded / INDEX).write_text(json.dumps({"weight_map": shards}))
    assert_same(sharded, whole)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensor: tensor.T, "[128, 256], but the configuration needs [256, 128]"),
        (lambda tensor: tensor[0], "float32 [128], but the configuration needs [256, 128]"),
        (lambda tensor: tensor.to(torch.float8_e4m3fn), "has no tensor"),
    ],
)
def test_a_tensor_that_does_not_fit(whole, change, cause):
    edit_tensors(whole, lambda tensors: tensors.update({DOWN: change(tensors[DOWN])}))
    refused(whole, whole, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "kimi_k3"}, "model_type is 'kimi_k3', but must be a family of MoE"),
        ({"hidden_size": "256"}, "hidden_size is '256'"),
        ({"num_experts_per_tok": None}, "num_experts_per_tok is None"),
        ({"hidden_act": "situ"}, "activation_situ_beta is None, but must be a positive number"),
        ({"topk_group": 9}, "topk_group is 9"),
        (
            {"quantization_config": {"quant_method": "bitsandbytes"}},
            "quant_method is 'bitsandbytes'",
        ),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits is 3, but must be 4"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [0]}},
            "weight_block_size is [0]",
        ),
        (
            {
                "quantization_config": {
                    "quant_method": "compressed-tensors",
                    "format": "marlin-24",
                }
            },
            "format is 'marlin-24'",
        ),
    ],
)
def test_a_configuration_that_cannot_be_served(whole, changes, cause):
    edit_config(whole, **changes)
    refused(whole, whole / "config.json", cause)


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize("content", [b"", b'{"a": ', b"[]", b"\x80\x04"])
def test_damaged_json(sharded, name, content):
    (sharded / name).write_bytes(content)
    refused(sharded, sharded / name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(whole, sharded, encoding):
    for path in (sharded / "config.json", sharded / INDEX):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert_same(sharded, whole)


def test_pickles_are_never_loaded(whole):
    (whole / "model.safetensors").unlink()
    torch.save({}, whole / "pytorch_model.bin")
    refused(whole, whole, "pytorch_model.bin is pickled")
    (whole / INDEX).write_text(json.dumps({"weight_map": {DOWN: "pytorch_model.bin"}}))
    refused(whole, INDEX, "must name a .safetensors file")


@pytest.mark.parametrize(
    "name",
    [
        "../whole/model.safetensors",
        "{whole}/model.safetensors",
        "link/model.safetensors",
        "link.safetensors",
    ],
)
def test_an_index_cannot_reach_outside_its_folder(whole, sharded, name):
    (sharded / "link").symlink_to(whole)
    (sharded / "link.safetensors").symlink_to(whole / "model.safetensors")
    shards = shards_of(sharded) | {DOWN: name.format(whole=whole)}
    (sharded / INDEX).write_text(json.dumps({"weight_map": shards}))
    refused(sharded, sharded, "outside its folder")


def test_a_hub_name_fetches_only_what_the_layer_needs(whole, sharded, tmp_path, monkeypatch):
    cached = tmp_path / "cache/models--some--model"
    snapshot = cached / "snapshots/0123abcd"

    def download(model, name, revision):
        assert (model, revision) == ("some/model", None if name == "config.json" else snapshot.name)
        if not (sharded / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        for folder in (cached / "blobs", snapshot):
            folder.mkdir(parents=True, exist_ok=True)
        if not (snapshot / name).exists():
            shutil.copyfile(sharded / name, cached / "blobs" / name)
            (snapshot / name).symlink_to(f"../../blobs/{name}")
        return str(snapshot / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_same("some/model", whole)
    needed = {file for name, file in shards_of(sharded).items() if ".1.mlp." in name}
    assert {path.name for path in snapshot.glob("*.safetensors")} == needed
    assert_same(snapshot, whole)


def test_a_path_that_is_no_folder(whole):
    refused(whole / "config.json", "config.json', but must be a checkpoint's folder")
    refused("./missing", "'./missing', but must be a checkpoint's folder")


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_single_file_goes_before_an_index_as_in_transformers(sharded, tmp_path, is_stale):
    make_model("deepseek_v3").save_pretrained(tmp_path / "other")
    for shard in sharded.glob("*.safetensors") if is_stale else ():
        shard.unlink()
    shutil.copy(tmp_path / "other/model.safetensors", sharded)
    assert_same(sharded, tmp_path / "other")


def test_a_subfolder_of_a_snapshot_in_the_hubs_cache(whole, tmp_path):
    blobs = shutil.copytree(whole, tmp_path / "models--a--b/blobs")
    (folder := blobs.parent / "snapshots/0123/fp8").mkdir(parents=True)
    for blob in blobs.iterdir():
        (folder / blob.name).symlink_to(f"../../../blobs/{blob.name}")
    assert_same(folder, whole)


def test_a_header_that_leaves_the_tensors_unaligned(whole, tmp_path):
    path = shutil.copytree(whole, tmp_path / "odd") / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])
    assert_same(path.parent, whole)


def test_gguf_is_named(tmp_path):
    (tmp_path / "model-Q4.gguf").write_bytes(b"GGUF")
    refused(tmp_path, "model-Q4.gguf is a GGUF file")
    refused(tmp_path / "model-Q4.gguf", "is a GGUF file")


def test_a_mistyped_folder_is_not_looked_up_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    (tmp_path / "models").mkdir()
    refused("models/qwne", "models is a folder here")
