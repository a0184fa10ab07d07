"""`from_pretrained`: formats, memory, placement, and the life of the model that it returns."""

import copy
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import octomoe as om
from models import dequantized, edit_config, edit_tensors, error_of, make_model, save_as_mxfp4
from octomoe.checkpoint import dense
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.storage import Storage
from octomoe.integrations.transformers import from_pretrained, patch

TOKENS = torch.arange(3, 19)[None]
FP32_ERROR = 1e-4
EXPORTED = Path(__file__).parent / "exporters"
RECIPES = [
    {"format": "fp8"},
    {"format": "int8"},
    {"format": "uint8", "group_size": 64, "zero_points": True},
    {"format": "int4"},
    {"format": "int4", "group_size": 64, "zero_points": True},
    {"format": "mxfp4"},
    {"format": "nvfp4"},
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("saved")
    make_model("qwen3_moe", num_experts=4).save_pretrained(folder)
    return folder


def logits_of(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits


def experts_of(model, index=0):
    return model.model.layers[index].mlp.experts.experts


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_a_format_is_that_of_patch_and_is_saved(saved, tmp_path, recipe):
    model = from_pretrained(saved, **recipe)
    patched = patch(AutoModelForCausalLM.from_pretrained(saved), **recipe)
    assert experts_of(model).down.format == recipe["format"]
    assert error_of(logits_of(model), logits_of(patched)) < FP32_ERROR
    for own in (model, patched):
        own.save_pretrained(tmp_path)
        assert not hasattr(own.config, "quantization_config")
        again = from_pretrained(tmp_path)
        assert torch.equal(experts_of(again).down.dequantize(), experts_of(own).down.dequantize())
        assert error_of(logits_of(again), logits_of(own)) < FP32_ERROR


@pytest.mark.parametrize("format", ["int4", "nvfp4", "fp8"])
@pytest.mark.parametrize("gpu_bytes", [None, 200_000])
def test_a_gpu_gives_the_cpus_result(saved, tmp_path, cuda, format, gpu_bytes):
    options = {"format": format, "dtype": torch.bfloat16}
    expected = from_pretrained(saved, **options)
    model = from_pretrained(saved, device_map="auto", gpu_bytes=gpu_bytes, **options)
    assert model.device.type == "cuda"
    # A few tokens may choose another expert.
    errors = (logits_of(model).cpu() - logits_of(expected)).norm(dim=-1)
    assert (errors / logits_of(expected).norm(dim=-1)).median() < 0.03
    assert model.generate(TOKENS.cuda(), max_new_tokens=2).shape == (1, 18)
    model.save_pretrained(tmp_path)
    again = experts_of(from_pretrained(tmp_path)).down.dequantize()
    assert torch.equal(again, experts_of(expected).down.dequantize())


def test_gpu_bytes_is_shared_by_the_most_used_experts(saved, tmp_path):
    whole = from_pretrained(saved, format="int4")
    one = sum(tensor.nbytes for tensor in whole.model.layers[0].mlp.experts.buffers()) // 4
    counts = [[0, 9, 0, 8], [1, 1, 7, 1]]
    model = from_pretrained(saved, format="int4", gpu_bytes=3 * one, counts=counts)
    maps = [experts_of(model, index).gpu_experts.expert_map.tolist() for index in (0, 1)]
    assert maps == [[-1, 0, -1, 1], [-1, -1, 0, -1]]
    assert error_of(logits_of(model), logits_of(whole)) < FP32_ERROR
    assert model.num_parameters() == whole.num_parameters()
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(from_pretrained(tmp_path)), logits_of(whole))


def test_it_prints_counts_pickles_and_generates(saved, tmp_path, capsys):
    folder = shutil.copytree(saved, tmp_path / "model")
    transformers.GenerationConfig(max_new_tokens=3).save_pretrained(folder)
    own = AutoModelForCausalLM.from_pretrained(folder)
    model = from_pretrained(folder, format="int4", attn_implementation="eager")
    assert "Quantising experts: 100%" in capsys.readouterr().err
    assert type(model) is type(own)
    assert (model.name_or_path, model.config._attn_implementation) == (str(folder), "eager")
    assert "(experts=4, hidden=256, intermediate=128, format=int4)" in str(model)
    assert model.num_parameters() == own.num_parameters()
    assert model.num_parameters(only_trainable=True) == sum(p.numel() for p in model.parameters())
    assert model.generate(TOKENS).shape == (1, 19)
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert torch.equal(logits_of(other), logits_of(model))


def test_options_reach_transformers(saved):
    own = AutoModelForCausalLM.from_pretrained(saved, hidden_act="gelu", num_hidden_layers=1)
    model = from_pretrained(saved, hidden_act="gelu", num_hidden_layers=1)
    assert error_of(logits_of(model), logits_of(own)) < FP32_ERROR
    assert experts_of(from_pretrained(saved, dtype="bfloat16")).down.format == "bf16"


def test_a_checkpoint_that_names_no_class_or_type(saved, tmp_path):
    edit_config(shutil.copytree(saved, tmp_path / "model"), architectures=None, dtype=None)
    (tmp_path / "model/generation_config.json").unlink()
    model = from_pretrained(tmp_path, subfolder="model")
    assert torch.equal(logits_of(model), logits_of(from_pretrained(saved)))


@pytest.mark.usefixtures("fp32_arithmetic")
def test_gpt_oss_stays_in_mxfp4(tmp_path):
    save_as_mxfp4(make_model("gpt_oss", num_local_experts=4), tmp_path / "in")
    model = from_pretrained(tmp_path / "in")
    assert experts_of(model).down.format == "mxfp4"
    expected = logits_of(dequantized(tmp_path / "in", transformers.Mxfp4Config))
    assert error_of(logits_of(model), expected) < FP32_ERROR
    model.save_pretrained(tmp_path / "out")
    assert torch.equal(logits_of(from_pretrained(tmp_path / "out")), logits_of(model))


@pytest.mark.usefixtures("fp32_arithmetic")
def test_fp8_attention_is_expanded_and_the_experts_are_not(tmp_path):
    own = make_model("deepseek_v3", q_lora_rank=128, kv_lora_rank=128)
    own.save_pretrained(tmp_path)

    def change(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            weight = om.quantize(tensors[name][None])
            tensors[name], tensors[f"{name}_scale_inv"] = weight.data[0], weight.scale[0]

    def expand(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name] = om.quantize(tensors[name][None]).dequantize()[0]

    own.save_pretrained(tmp_path / "expanded")
    edit_tensors(tmp_path / "expanded", expand)
    edit_tensors(tmp_path, change)
    described = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_config(tmp_path, quantization_config=described)
    model = from_pretrained(tmp_path)
    assert experts_of(model, 1).down.format == "fp8"
    expected = logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "expanded"))
    assert error_of(logits_of(model), expected) < FP32_ERROR


@pytest.mark.filterwarnings("ignore:.*scattered groups")
@pytest.mark.parametrize(
    "path", sorted(EXPORTED.glob("*/config.json")), ids=lambda p: p.parent.name
)
def test_every_exporters_matrices_load_as_experts_and_as_linear_layers(path, tmp_path):
    layer = om.load(path.parent, 0)
    found = dense.readers(Storage(Files(path.parent)), ())
    for name, weight in (("up", layer.experts.gate_up[1]), ("down", layer.experts.down)):
        if read := found.get(f"model.layers.0.mlp.experts.0.{name}_proj.weight"):
            assert torch.equal(read().float(), weight.dequantize()[0])
        else:
            assert path.parent.name.endswith("stacked")
    config = json.loads(path.read_bytes())
    sizes = {"vocab_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = from_pretrained(path.parent, **sizes, num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    x = torch.randn(1, 5, config["hidden_size"])
    for own in (model, from_pretrained(tmp_path)):
        ids, weights = layer.route(x[0])
        result = own.model.layers[0].mlp.experts(x[0], ids, weights)
        assert error_of(result, layer(x[0])) < FP32_ERROR


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int3"}, "format is 'int3', but must be one of"),
        ({"group_size": 32}, "needs format"),
        ({"format": "nvfp4", "group_size": 32}, "group_size is 32, but nvfp4 has 16"),
        ({"format": "int4", "group_size": 0}, "must be even and positive"),
        ({"format": "mxfp4", "zero_points": True}, "mxfp4 has none"),
        ({"gpu_bytes": 0, "counts": [1]}, "counts has shape"),
        ({"device_map": {"": "disk"}}, "device_map offloads"),
        ({"gguf_file": "x"}, "gguf_file was given"),
        ({"num_hidden_layers": 3}, "has no router for layer 2"),
        ({"moe_intermediate_size": 64}, r"has experts of \[4, 256, 64\]"),
    ],
)
def test_a_bad_option_is_named(saved, options, message):
    with pytest.raises(ValueError, match=message):
        from_pretrained(saved, **options)


_DOWN = "model.layers.1.mlp.experts.3.down_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{_DOWN}.weight"), f"no tensor {_DOWN}.weight"),
        (lambda t: t[f"{_DOWN}.weight"][0].fill_(torch.nan), f"{_DOWN}.weight: it has NaN"),
        (lambda t: t.update({f"{_DOWN}.pre_quant_scale": torch.ones(1)}), "cannot apply"),
        (lambda t: t.update({"lm_head.weight": t["lm_head.weight"].char()}), "with scales"),
    ],
)
def test_a_bad_checkpoint_is_named(saved, tmp_path, change, message):
    edit_tensors(shutil.copytree(saved, tmp_path / "model"), change)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path / "model", format="mxfp4")


def test_nothing_is_rounded_twice(saved, tmp_path):
    from_pretrained(saved, format="int4").save_pretrained(tmp_path)
    again = from_pretrained(tmp_path, format="int4")
    assert torch.equal(logits_of(again), logits_of(from_pretrained(tmp_path)))
    with pytest.raises(ValueError, match="format is 'nvfp4', but the experts are already int4"):
        from_pretrained(tmp_path, format="nvfp4")


def test_a_state_dict_with_wider_scales_loads_whole(saved):
    state = from_pretrained(saved, format="int4").state_dict()
    model = from_pretrained(saved, format="int4", dtype=torch.bfloat16)
    name = "model.layers.0.mlp.experts.experts_down_scale"
    module = model.model.layers[0].mlp.experts
    module.experts_down_scale = module.experts_down_scale.bfloat16()
    model.load_state_dict(state)
    assert torch.equal(model.state_dict()[name], state[name])


_PEAK = """
import re, sys, transformers, octomoe as om
load = om.integrations.transformers.from_pretrained
load(sys.argv[1], format=sys.argv[2] or None)  # Imports what is needed.
def bytes_of(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
open("/proc/self/clear_refs", "w").write("5")  # Forgets the peak so far.
before = bytes_of("VmRSS")
model = load(sys.argv[3], format=sys.argv[2] or None)
print((bytes_of("VmHWM") - before) / model.get_memory_footprint())
"""


@pytest.mark.slow
@pytest.mark.parametrize("format", ["", "int4"])
def test_peak_memory_is_little_more_than_the_model(saved, tmp_path, format):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 32}
    make_model("qwen3_moe", **sizes, num_hidden_layers=8).bfloat16().save_pretrained(tmp_path)
    command = [sys.executable, "-c", _PEAK, saved, format, tmp_path]
    assert 0.9 < float(subprocess.run(command, check=True, capture_output=True).stdout) < 1.15
