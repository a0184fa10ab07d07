"""Each quantised format of checkpoints loads, whole and in shards, to the saved values."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file

import octomoe as om
from models import edit_config, edit_tensors, make_model

PREFIX = "model.layers.0.mlp.experts"


@pytest.fixture
def folder(tmp_path):
    make_model(
        "qwen3_moe", num_hidden_layers=1, num_experts=2, moe_intermediate_size=256
    ).save_pretrained(tmp_path)
    return tmp_path


def replace_experts(folder, convert):
    """convert(module, weight) gives its tensors and their values. Returns the values."""
    values = {}

    def change(tensors):
        for name in [name for name in tensors if name.startswith(PREFIX)]:
            module = name.removesuffix(".weight")
            own, values[module] = convert(module, tensors.pop(name))
            tensors.update({f"{module}.{key}": tensor for key, tensor in own.items()})

    edit_tensors(folder, change)
    return values


def assert_loads(folder, values, format, precision, rtol=1e-6):
    for world in (1, 3):
        parts = [om.load(folder, 0, shard=(rank, world)).experts for rank in range(world)]
        assert (parts[0].down.format, parts[0].precision) == (format, precision)
        loaded = {
            "gate": torch.cat([part.gate_up[0].dequantize() for part in parts], dim=1),
            "up": torch.cat([part.gate_up[1].dequantize() for part in parts], dim=1),
            "down": torch.cat([part.down.dequantize() for part in parts], dim=2),
        }
        for name, tensor in loaded.items():
            expected = torch.stack([values[f"{PREFIX}.{e}.{name}_proj"] for e in range(2)])
            torch.testing.assert_close(tensor, expected.float(), rtol=rtol, atol=0)


def compress(folder, weights, activations):
    """Has compressed-tensors quantise the experts, and write its configuration."""
    import compressed_tensors as ct
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    saved = load_file(folder / "model.safetensors")
    names = [name.removesuffix(".weight") for name in saved if name.startswith(PREFIX)]
    linears = torch.nn.ModuleList(torch.nn.Linear(256, 256, bias=False) for _ in names)
    scheme = q.QuantizationScheme(
        targets=["Linear"], weights=weights, input_activations=activations
    )
    q.apply_quantization_config(linears, q.QuantizationConfig(config_groups={"group_0": scheme}))
    values = {}
    for name, linear in zip(names, linears.requires_grad_(False), strict=True):
        weight = linear.weight.copy_(saved[f"{name}.weight"])
        rows, cols = (*linear.weight_scale.shape, 1)[:2]
        blocks = weight.view(rows, 256 // rows, cols, -1)
        overall = getattr(linear, "weight_global_scale", None)
        if overall is not None:
            overall.copy_(generate_gparam(weight.min(), weight.max()))
        limits = blocks.amin((1, 3)), blocks.amax((1, 3))
        scale, zero = calculate_qparams(*limits, scheme.weights, overall)
        linear.weight_scale.copy_(scale.view_as(linear.weight_scale))
        if not scheme.weights.symmetric:
            linear.weight_zero_point.copy_(zero.view_as(linear.weight_zero_point))
        zero = getattr(linear, "weight_zero_point", None)
        values[name] = q.fake_quantize(
            weight, linear.weight_scale, zero, scheme.weights, global_scale=overall
        )
    compressor = ct.ModelCompressor.from_pretrained_model(linears)
    compressor.compress_model(linears)
    compressor.update_config(folder)
    return replace_experts(
        folder, lambda name, _: (linears[names.index(name)].state_dict(), values[name])
    )


_GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 64}
_MX = {
    **_GROUPS,
    "type": "float",
    "group_size": 32,
    "scale_dtype": torch.uint8,
    "zp_dtype": torch.uint8,
}


@pytest.mark.parametrize(
    ("weights", "a8", "format"),
    [
        ({"type": "float", "strategy": "tensor"}, True, "fp8"),
        ({"type": "float", "strategy": "channel"}, False, "fp8"),
        ({"type": "float", "strategy": "block", "block_structure": [128, 128]}, True, "fp8"),
        ({"strategy": "channel"}, True, "int8"),
        ({"strategy": "channel", "symmetric": False}, True, "uint8"),
        ({"strategy": "channel"}, False, "uint8"),
        ({**_GROUPS, "num_bits": 8, "symmetric": False}, False, "uint8"),
        ({**_GROUPS, "group_size": 32}, False, "int4"),
        ({**_GROUPS, "symmetric": False}, False, "int4"),
        ({"num_bits": 4, "strategy": "channel", "symmetric": False}, False, "int4"),
        (_MX, False, "mxfp4"),
        (_MX, True, "mxfp4"),
        ({**_GROUPS, "group_size": 128}, True, "int4"),
    ],
)
def test_compressed_tensors(folder, weights, a8, format):
    activations = {"type": weights.get("type", "int"), "strategy": "token", "dynamic": True}
    values = compress(folder, weights, activations if a8 else None)
    declared = "fast" if format.endswith("4") else "auto"
    assert_loads(folder, values, format, declared if a8 else "a16")


@pytest.mark.parametrize("preset", ["NVFP4", "NVFP4A16"])
def test_compressed_tensors_nvfp4(folder, preset):
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    values = compress(folder, scheme.weights, scheme.input_activations)
    assert_loads(folder, values, "nvfp4", "a16")
    whole = om.load(folder, 0).experts
    gate, up = whole.gate_up
    assert (gate.global_scale != up.global_scale).all()
    second = om.load(folder, 0, experts=range(1, 2)).experts
    assert torch.equal(second.gate_up[1].dequantize(), up.dequantize()[1:])


@pytest.mark.parametrize("shape", [(2,), (2, 2)])
def test_nvfp4_with_gate_and_up_in_one_stack(folder, shape):
    stacks = {
        name: dataclasses.replace(
            om.quantize(torch.randn(2, rows, 256), "nvfp4"), global_scale=torch.rand(own) + 0.5
        )
        for name, rows, own in (("gate_up", 512, shape), ("down", 256, (2,)))
    }
    replace_experts(folder, lambda *_: ({}, None))
    tensors = {
        f"{PREFIX}.{name}_proj{key}": tensor
        for name, one in stacks.items()
        for key, tensor in {"": one.data, "_scale": one.scale, "_scale_2": one.global_scale}.items()
    }
    edit_tensors(folder, lambda all: all.update(tensors))
    matrices = (*stacks["gate_up"].dequantize().chunk(2, 1), stacks["down"].dequantize())
    values = {
        f"{PREFIX}.{expert}.{name}_proj": matrix[expert]
        for name, matrix in zip(("gate", "up", "down"), matrices, strict=True)
        for expert in range(2)
    }
    assert_loads(folder, values, "nvfp4", "a16", rtol=0)


@pytest.mark.parametrize(
    ("key", "scale_dtype", "block"),
    [
        ("weight_scale_inv", torch.float32, [128, 128]),
        ("weight_scale_inv", torch.bfloat16, [128, 128]),
        ("weight_scale_inv", torch.uint8, [128, 128]),
        ("scale", torch.float8_e8m0fnu, [128, 128]),
        ("weight_scale", torch.float32, None),
    ],
)
def test_fp8(folder, key, scale_dtype, block):
    def convert(_, weight):
        codes = (weight * 500).to(torch.float8_e4m3fn)
        exponents = torch.randint(110, 125, (2, 2) if block else (), dtype=torch.uint8)
        scale = 2 ** (exponents.float() - 127)
        stored = exponents.view(scale_dtype) if scale_dtype.itemsize == 1 else scale.to(scale_dtype)
        each = scale.kron(torch.ones(block)) if block else scale
        return {"weight": codes, key: stored, "input_scale": torch.ones(())}, codes.float() * each

    values = replace_experts(folder, convert)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    assert_loads(folder, values, "fp8", "auto")


def test_fp4_experts_ignore_the_block_size(folder):
    def convert(_, weight):
        codes, exponents = torch.randint(16, weight.shape), torch.randint(110, 125, (256, 8))
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
        own = {
            "weight": (codes[:, 0::2] + 16 * codes[:, 1::2]).byte().view(torch.int8),
            "scale": exponents.byte().view(torch.float8_e8m0fnu),
        }
        return own, values * 2.0 ** (exponents - 127).repeat_interleave(32, 1)

    values = replace_experts(folder, convert)
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    edit_config(folder, quantization_config=scheme, expert_dtype="fp4")
    assert_loads(folder, values, "mxfp4", "fast")
    assert om.load(folder, 0, precision="a16").experts.precision == "a16"
    with pytest.raises(ValueError, match="load: precision is 'a4', but must be one of"):
        om.load(folder, 0, precision="a4")


def pack(codes, order):
    """Eight columns to a word, whose nth nibble has column order[n]."""
    return sum(codes[:, col::8] << 4 * nibble for nibble, col in enumerate(order)).int()


@pytest.mark.parametrize(
    "scheme",
    [
        {"quant_method": "gptq", "sym": True},
        {"quant_method": "gptq", "sym": False},
        {"quant_method": "gptq", "sym": False, "group_size": -1},
        {"quant_method": "gptq", "sym": False, "checkpoint_format": "gptq_v2"},
        {"quant_method": "gptq", "sym": False, "desc_act": True},
        {"quant_method": "awq", "version": "GEMM"},
    ],
    ids=str,
)
def test_gptq_and_awq(folder, scheme):
    scheme = {"bits": 4, "group_size": 64} | scheme
    groups, reordered = 4 if scheme["group_size"] == 64 else 1, scheme.get("desc_act")

    def convert(_, weight):
        codes = torch.randint(16, weight.T.shape)
        zeros = (
            torch.full((groups, 256), 8) if scheme.get("sym") else torch.randint(16, (groups, 256))
        )
        scales = torch.rand(groups, 256).half()
        group_of = (torch.randperm(256) if reordered else torch.arange(256)) * groups // 256
        if scheme["quant_method"] == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            own = {"qweight": pack(codes, order), "qzeros": pack(zeros, order)}
        else:
            ones = 0 if "checkpoint_format" in scheme else 0x11111111  # As GPTQModel writes it.
            own = {
                "qweight": pack(codes.T, range(8)).T,
                "qzeros": pack(zeros, range(8)) - ones,
                "g_idx": group_of.int(),
            }
        values = ((codes - zeros[group_of]) * scales[group_of].float()).T
        return own | {"scales": scales}, values.bfloat16() if reordered else values

    values = replace_experts(folder, convert)
    edit_config(folder, quantization_config=scheme)
    if reordered:
        with pytest.warns(UserWarning, match="its experts become BF16"):
            assert_loads(folder, values, "bf16", "a16")
    else:
        assert_loads(folder, values, "int4", "a16")
