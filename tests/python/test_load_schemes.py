"""Files that each format's own library wrote, and checkpoints that mix schemes."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import octomoe as om
from models import edit_config, edit_tensors, error_of, make_model

EXPORTED = Path(__file__).parent / "exporters"
BLOCK = "model.layers.0.mlp"

#: The formats of gate, up and down, as loaded.
FORMATS = {
    "auto_round-asymmetric": "int4 int4 int4",
    "auto_round-awq": "int4 int4 int4",
    "auto_round-mxfp4": "mxfp4 mxfp4 mxfp4",
    "auto_round-symmetric": "int4 uint8 int4",
    "autoawq": "int4 int4 int4",
    "gptqmodel-asymmetric": "int4 int4 int4",
    "gptqmodel-desc_act": "bf16 bf16 bf16",
    "gptqmodel-dynamic": "int4 uint8 int4",
    "gptqmodel-v2": "int4 int4 int4",
    "modelopt-fp8": "fp8 fp8 fp8",
    "modelopt-fp8_block": "fp8 fp8 fp8",
    "modelopt-fp8_channel": "fp8 fp8 fp8",
    "modelopt-fp8_stacked": "fp8 fp8 fp8",
    "modelopt-int4": "int4 int4 int4",
    "modelopt-int8": "int8 int8 int8",
    "modelopt-mxfp4": "mxfp4 mxfp4 mxfp4",
    "modelopt-mxfp8": "fp8 fp8 fp8",
    "modelopt-nvfp4": "nvfp4 nvfp4 nvfp4",
    "modelopt-nvfp4_stacked": "nvfp4 nvfp4 nvfp4",
}

pytestmark = pytest.mark.filterwarnings("ignore:.*activation order")


def weights_of(experts):
    first = experts.gate_up if isinstance(experts.gate_up, tuple) else (experts.gate_up,) * 2
    return dict(zip(("gate", "up", "down"), (*first, experts.down), strict=True))


def values_of(experts):
    values = {name: weight.dequantize() for name, weight in weights_of(experts).items()}
    if experts.layout == "interleaved":
        values |= {"gate": values["gate"][:, 0::2], "up": values["up"][:, 1::2]}
    return values


def assert_expert(experts, index, source):
    """The exporters' readers give FP16. With activation order, ours gives BF16."""
    rtol = 2**-10 + (2**-8 if source.endswith("desc_act") else 2**-10)
    expected = load_file(EXPORTED / source / "values.safetensors")
    for name, values in values_of(experts).items():
        torch.testing.assert_close(values[index], expected[name].float(), rtol=rtol, atol=1e-6)


def copied(name, tmp_path):
    return shutil.copytree(EXPORTED / name, tmp_path / name)


def put_expert(folder, module, source):
    """Gives `module` the tensors of expert 1 in another checkpoint, or its values in FP16."""

    def change(tensors):
        for name in [name for name in tensors if name.startswith(f"{module}.")]:
            del tensors[name]
        if source.endswith("values"):
            values = load_file(EXPORTED / f"{source}.safetensors")
            tensors |= {f"{module}.{name}_proj.weight": value for name, value in values.items()}
            return
        for name, tensor in load_file(EXPORTED / source / "model.safetensors").items():
            if name.startswith(old := f"{BLOCK}.experts.1."):
                tensors[f"{module}.{name.removeprefix(old)}"] = tensor

    edit_tensors(folder, change)


@pytest.mark.parametrize("name", FORMATS)
def test_the_values_are_those_of_the_exporters_reader(name, device):
    layer = om.load(EXPORTED / name, 0)
    assert_expert(layer.experts, 1, name)
    assert [weight.format for weight in weights_of(layer.experts).values()] == FORMATS[name].split()
    x = torch.randn(5, 64).bfloat16()
    expected = om.reference(layer.experts, x, *layer.route(x))
    experts, x = dataclasses.replace(layer.to(device).experts, precision="a16"), x.to(device)
    assert error_of(experts(x, *layer.route(x)), expected) < 0.01


def test_biases_are_read_though_no_configuration_announces_them():
    stored = load_file(EXPORTED / "autoawq/model.safetensors")
    expected = torch.stack([stored[f"{BLOCK}.experts.{e}.down_proj.bias"] for e in range(2)])
    assert torch.equal(om.load(EXPORTED / "autoawq", 0).experts.down.bias, expected)


@pytest.mark.parametrize("name", ["gptqmodel-asymmetric", "gptqmodel-desc_act"])
def test_zero_points_and_groups_are_read_whatever_the_configuration_says(tmp_path, name):
    folder = copied(name, tmp_path)
    description = {"quant_method": "gptq", "bits": 8, "group_size": 128, "sym": True}
    edit_config(folder, quantization_config=description | {"desc_act": False})
    assert_expert(om.load(folder, 0).experts, 1, name)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("gptqmodel-asymmetric", "gptqmodel-asymmetric/values"),
        ("gptqmodel-asymmetric", "gptqmodel-dynamic"),
        ("modelopt-fp8", "modelopt-fp8_block"),
        ("modelopt-fp8_channel", "modelopt-mxfp8"),
        ("modelopt-int8", "modelopt-fp8"),
        ("modelopt-nvfp4", "modelopt-fp8"),
        ("modelopt-mxfp4", "modelopt-nvfp4"),
    ],
)
def test_one_expert_unlike_the_rest_is_widened_without_loss(tmp_path, name, other):
    folder = copied(name, tmp_path)
    put_expert(folder, f"{BLOCK}.experts.0", other)
    with pytest.warns(UserWarning, match="in expert 0.* widened without loss"):
        experts = om.load(folder, 0).experts
    assert_expert(experts, 0, other.removesuffix("/values"))
    alone = values_of(om.load(EXPORTED / name, 0).experts)
    assert all(torch.equal(values[1], alone[key][1]) for key, values in values_of(experts).items())


def test_the_shared_expert_and_the_router_have_schemes_of_their_own(tmp_path):
    folder = copied("gptqmodel-dynamic", tmp_path)
    put_expert(folder, f"{BLOCK}.shared_experts", "modelopt-fp8_channel")
    edit_config(folder, model_type="glm4_moe", n_routed_experts=2, n_shared_experts=None)
    codes, scale = torch.randint(-100, 100, (2, 64), dtype=torch.int8), torch.rand(2, 1)
    router = {"weight": codes, "weight_scale": scale, "e_score_correction_bias": torch.zeros(2)}
    edit_tensors(folder, lambda all: all.update({f"{BLOCK}.gate.{k}": router[k] for k in router}))
    layer = om.load(folder, 0)
    assert (layer.experts.down.format, layer.shared.down.format) == ("int4", "fp8")
    assert_expert(layer.experts, 1, "gptqmodel-dynamic")
    assert_expert(layer.shared, 0, "modelopt-fp8_channel")
    assert torch.equal(layer.router_weight, codes * scale)


@pytest.mark.parametrize("name", ["modelopt-int4", "modelopt-nvfp4", "modelopt-fp8"])
def test_a_scheme_that_only_hf_quant_config_names(octomoe, tmp_path, name):
    folder = copied(name, tmp_path)
    config = json.loads((folder / "config.json").read_bytes())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    _, output = octomoe("bench", name, "--tokens", "1", "--no-peers", "--json")
    assert json.loads(output.out)["cells"][0]["shape"]["format"] == FORMATS[name].split()[0]
    assert_expert(om.load(folder, 0).experts, 1, name)


def test_deepseek_v4_is_fp4_unless_it_says_otherwise(octomoe, tmp_path):
    make_model("deepseek_v4").config.save_pretrained("model")
    description = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    for more, format in (({}, "mxfp4"), ({"expert_dtype": "fp8"}, "fp8")):
        edit_config(tmp_path / "model", quantization_config=description, **more)
        _, output = octomoe("bench", "model", "--tokens", "1", "--no-peers", "--json")
        assert json.loads(output.out)["cells"][0]["shape"]["format"] == format


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("weight_scale_2", None, "no tensor with its global scale"),
        ("weight_scale_2", torch.tensor(torch.nan), "must be finite"),
        ("weight_scale_2", torch.tensor(-1.0), "not negative"),
        ("weight_scale_2", torch.ones(3), r"weight_scale_2 is float32 \[3\], but must be one"),
        ("weight_scale", torch.full((32, 4), torch.nan).to(torch.float8_e4m3fn), "NaN"),
        ("weight_scale", torch.ones(32, 2).to(torch.float8_e4m3fn), r"scale has shape"),
        ("weight_global_scale", torch.ones(1), "cannot apply"),
        ("pre_quant_scale", torch.ones(64), "cannot apply"),
    ],
)
def test_damaged_nvfp4_is_refused_by_name(tmp_path, key, value, expected):
    folder, module = copied("modelopt-nvfp4", tmp_path), f"{BLOCK}.experts.1.up_proj"
    name = f"{module}.{key}"
    edit_tensors(folder, lambda all: all.pop(name) if value is None else all.update({name: value}))
    with pytest.raises(ValueError, match=f"{module}.*{expected}"):
        om.load(folder, 0)


@pytest.mark.parametrize("ignored", [False, True])
def test_nvfp4_experts_among_other_schemes(octomoe, tmp_path, ignored):
    folder = copied("modelopt-nvfp4", tmp_path)
    put_expert(folder, f"{BLOCK}.shared_experts", "modelopt-fp8" + "/values" * ignored)
    layers = {f"{BLOCK}.experts": {"quant_algo": "NVFP4", "group_size": 16}}
    description = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    if ignored:
        description["ignore"] = ["*.shared_experts.*"]
    else:
        layers[f"{BLOCK}.shared_experts"] = {"quant_algo": "FP8"}
    edit_config(folder, model_type="glm4_moe", quantization_config=description)
    bias = {f"{BLOCK}.gate.e_score_correction_bias": torch.zeros(2)}
    edit_tensors(folder, lambda all: all.update(bias))
    layer = om.load(folder, 0)
    assert_expert(layer.experts, 1, "modelopt-nvfp4")
    assert_expert(layer.shared, 0, "modelopt-fp8")
    assert (layer.experts.precision, layer.shared.precision) == (
        "a16",
        "a16" if ignored else "auto",
    )
    assert om.load(folder, 0, precision="a16").shared.precision == "a16"
    _, output = octomoe("bench", folder.name, "--tokens", "1", "--no-peers", "--json")
    assert json.loads(output.out)["cells"][0]["shape"]["format"] == "nvfp4"


def test_a_nan_code_is_refused_by_name(tmp_path):
    folder, name = copied("modelopt-fp8", tmp_path), f"{BLOCK}.experts.1.up_proj.weight"
    tensors = load_file(folder / "model.safetensors")
    tensors[name] = tensors[name].clone()
    tensors[name].view(torch.uint8)[3, 5] = 0xFF
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=f"{name}.*NaN"):
        om.load(folder, 0)
