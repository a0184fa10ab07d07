"""om.load and om.Layer, against the transformers models that wrote the checkpoints."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers

import models
import octomoe as om
from models import FP32_ERROR, HIDDEN, block_result, error_of, make_model


def inputs(device="cpu"):
    return torch.randn(2, 9, HIDDEN, device=device), torch.randint(
        models.VOCABULARY, (2, 9), device=device
    )


@pytest.fixture(scope="module", params=models.FAMILIES)
def saved(request, tmp_path_factory):
    torch.manual_seed(0)
    model, folder = make_model(request.param), tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder, max_shard_size="1MB")
    return model, folder


def test_a_layer_is_the_models_block(saved, device):
    model, folder = saved
    x, input_ids = inputs()
    for index in range(getattr(model.config, "first_k_dense_replace", 0), 2):
        result = om.load(folder, index, device=device)(x.to(device), input_ids.to(device))
        assert error_of(result, block_result(model, index, x, input_ids)) < FP32_ERROR


def test_a_checkpoint_in_transformers_own_names(saved, tmp_path):
    model, folder = saved
    model.save_pretrained(tmp_path, save_original_format=False)
    x, _ = inputs()
    assert torch.equal(om.load(str(tmp_path), 1)(x), om.load(folder, 1)(x))


def test_parts_add_up_to_the_whole(saved):
    _, folder = saved
    x, _ = inputs()
    parts = [
        om.load(folder, 1, experts=held, shard=(rank, 3))
        for held in (range(3), range(3, 8))
        for rank in range(3)
    ]
    assert [part.experts.down.shape for part in parts[:3]] == [
        (3, HIDDEN, size) for size in (32, 32, 64)
    ]
    assert error_of(sum(part(x) for part in parts), om.load(folder, 1)(x)) < FP32_ERROR


def test_to_changes_the_device_and_never_a_dtype(saved, device):
    layer = om.load(saved[1], 1)
    x, _ = inputs()
    expected = layer(x)
    moved = torch.nn.Sequential(copy.deepcopy(layer)).half().to(device, torch.bfloat16)
    assert {(tensor.dtype, tensor.device.type) for tensor in moved.buffers()} == {
        (torch.float32, device)
    }
    with torch.autocast(device):
        assert error_of(moved(x.to(device)), expected) < FP32_ERROR


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe"], ids=["logits_bias", "selection_bias"])
def test_a_state_dict_updates_a_layer(tmp_path, family, assign):
    make_model(family, first_k_dense_replace=0).save_pretrained(tmp_path)
    first, second = (om.load(tmp_path, index) for index in range(2))
    first.load_state_dict(second.state_dict(), assign=assign)
    x, _ = inputs()
    assert torch.equal(first(x), second(x))


@pytest.mark.parametrize("index", [0, 1], ids=["by_token_id", "by_logits"])
def test_a_layer_compiles(tmp_path, index):
    make_model("deepseek_v4").save_pretrained(tmp_path)
    layer, given = om.load(tmp_path, index), inputs()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(*given), layer(*given))


def test_a_multimodal_checkpoint_has_its_text_model_inside(tmp_path):
    model = make_model("llama4_text")
    model.save_pretrained(tmp_path)
    models.edit_config(
        tmp_path, model_type="llama4", hidden_size=7, text_config=model.config.to_dict()
    )

    def nest(tensors):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)

    models.edit_tensors(tmp_path, nest)
    x, _ = inputs()
    assert error_of(om.load(tmp_path, 0)(x), block_result(model, 0, x)) < FP32_ERROR


def test_gpt_oss_in_mxfp4(tmp_path, device):
    models.save_as_mxfp4(make_model("gpt_oss"), tmp_path)
    x, _ = inputs()
    expected = block_result(models.dequantized(tmp_path, transformers.Mxfp4Config), 1, x)
    parts = [om.load(tmp_path, 1, device=device, shard=(rank, 2)) for rank in range(2)]
    assert (parts[0].experts.down.format, parts[0].experts.precision) == ("mxfp4", "a16")
    assert error_of(sum(part(x.to(device)) for part in parts), expected) < 0.01


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"], ids=["separate", "stacked"])
def test_peak_memory_is_the_result_and_little_more(tmp_path, family, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")  # Or glibc may keep what is freed.
    sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_local_experts": 32}
    make_model(family, num_hidden_layers=1, **sizes).save_pretrained(tmp_path)
    program = """
import re, sys, octomoe
def peak(): return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
octomoe.load(sys.argv[1], 0, experts=range(1))
before = peak()
layer = octomoe.load(sys.argv[1], 0)
print(peak() - before)
"""
    growth = int(subprocess.check_output([sys.executable, "-c", program, tmp_path]))
    expert_bytes = 3 * 1024 * 512 * 4
    assert 28 * expert_bytes < growth < 33 * expert_bytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": 0}, "layer is 0, but must be one that has a router in .*: 1."),
        ({"layer": "1"}, "layer is a str, but must be an int"),
        ({"experts": range(4, 9)}, r"experts is range\(4, 9\), but must be .* of range\(0, 8\)"),
        ({"experts": range(-2, -1)}, "experts is range"),
        ({"experts": [0, 1]}, r"experts is \[0, 1\]"),
        ({"shard": (2, 2)}, r"shard is \(2, 2\), but must be \(rank, world\)"),
        ({"shard": (0, 5)}, "world of 5, but an intermediate of 128 allows at most 4"),
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"device": "cuda:99"}, "device is 'cuda:99'"),
        ({"path": None}, "path is a NoneType"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    make_model("deepseek_v3").save_pretrained(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        om.load(**{"path": tmp_path, "layer": 1} | options)


def test_bad_calls_of_a_layer(tmp_path):
    make_model("deepseek_v4").save_pretrained(tmp_path)
    layer, (x, input_ids) = om.load(tmp_path, 0), inputs()
    with pytest.raises(TypeError, match="input_ids is a NoneType"):
        layer(x)
    with pytest.raises(ValueError, match=r"input_ids is .* \[9\], but must be .* \[2, 9\]"):
        layer(x, input_ids[0])
    with pytest.raises(ValueError, match=r"x has shape \[2, 9, 5\], but must be \[\.\.\., 256\]"):
        layer(x[..., :5], input_ids)
    with pytest.raises(
        ValueError, match=r"router_weight has shape \[8\], but must be \[experts, 256\]"
    ):
        om.Layer(torch.ones(8), layer.router, layer.experts)
