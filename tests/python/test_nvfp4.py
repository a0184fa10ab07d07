"""What only NVFP4 has: E4M3 scales for 16 columns, under a global scale."""

import dataclasses

import pytest
import torch

import model
import octomoe as om
from cases import assert_right, make_case, row_errors
from conftest import Backend
from model import FP8

FEW_AND_MANY = pytest.mark.parametrize("tokens", [2, 100])


def packed(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


@pytest.mark.parametrize("tokens", [1, 4, 128])
def test_every_code_with_every_scale_is_exact(backend, tokens):
    """Token t picks column t of down. Each block has every code, and the rows' first blocks have
    every scale: zeros, subnormals and NaN too. Their other blocks have NaN only if that one has."""
    if backend.precision == "a8":
        pytest.skip("a8 takes no nvfp4 weights")
    device, size = backend.device, 256
    index = torch.arange(size, device=device)
    scales = (index[:, None] + 37 * index[: size // 16]) % 256
    scales = scales.where(scales % 128 != 127, index[:, None]).to(torch.uint8).view(FP8)

    def weight(codes, scale, global_scale):
        factor = torch.full((1,), global_scale, device=device)
        return om.Weight(packed(codes)[None], scale[None], format="nvfp4", global_scale=factor)

    identity = torch.eye(size, device=device)
    first = weight(2 * identity.long(), torch.full(scales.shape, 4.0, device=device).to(FP8), 0.25)
    down = weight((index[:, None] + index) % 16, scales, 2.0**-20)
    experts = om.Experts(first, down, layout="ungated", activation="relu2", precision="a16")
    ids = torch.zeros(tokens, 1, dtype=torch.int32, device=device)
    torch.set_flush_denormal(True)  # A decoder that leans on denormal operands fails under this.
    try:
        result = torch.cat([experts(x, ids, ids + 1.0) for x in identity[:128].split(tokens)])
    finally:
        torch.set_flush_denormal(False)

    values = model.weight_values(down, 0)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(down.dequantize()[0].double(), values, **exactly)
    expected = values.T[:128].where(index % 128 != 127, torch.nan)
    torch.testing.assert_close(result.double(), expected, **exactly)


@FEW_AND_MANY
@pytest.mark.parametrize("layout", ["pair", "gate_up", "up_gate", "interleaved"])
def test_gate_and_up_keep_their_own_global_scales(backend, layout, tokens):
    """They are 16,384 times apart, and many of gate's block scales are subnormal."""
    case = make_case(backend, tokens=tokens, format="nvfp4", pair=True, bias=True)
    gate, up = (
        dataclasses.replace(
            weight,
            scale=(weight.scale.float() / factor).to(FP8),
            global_scale=weight.global_scale * factor,
        )
        for weight, factor in zip(case.experts.gate_up, (4096, 0.25), strict=True)
    )
    case.change_experts(gate_up=(gate, up))
    if layout == "pair":
        assert_right(case)
        return

    def joined(name, axis=2 if layout == "interleaved" else 1):
        halves = [
            getattr(half, name) for half in ((up, gate) if layout == "up_gate" else (gate, up))
        ]
        return (
            torch.stack(halves, 1)
            if name == "global_scale"
            else torch.stack(halves, axis).flatten(1, 2)
        )

    tensors = {name: joined(name) for name in ("data", "scale", "bias", "global_scale")}
    stacked = dataclasses.replace(case)
    stacked.change_experts(gate_up=om.Weight(format="nvfp4", **tensors), layout=layout)
    assert_right(case, stacked.run())


@FEW_AND_MANY
@pytest.mark.parametrize("size", [384, 48, 40])
def test_shards_add_up_to_the_layer(backend, size, tokens):
    """They are views. Those of 40 columns start inside a block."""
    sizes = {"tokens": tokens, "hidden": 128, "intermediate": 4 * size}
    whole = make_case(backend, format="nvfp4", pair=True, dtype=torch.float32, **sizes)
    down, total = whole.experts.down, 0
    for start in range(0, 4 * size, size):
        rows, stop = slice(start, start + size), start + size
        case = dataclasses.replace(whole)
        case.change_experts(
            gate_up=tuple(
                dataclasses.replace(weight, data=weight.data[:, rows], scale=weight.scale[:, rows])
                for weight in whole.experts.gate_up
            ),
            down=dataclasses.replace(
                down,
                data=down.data[..., start // 2 : stop // 2],
                scale=down.scale[..., start // 16 : -(-stop // 16)],
                offset=(0, start % 16),
            ),
        )
        result = case.run()
        assert_right(case, result)
        total += result
    assert row_errors(total, whole.model()).max() < 0.01


@FEW_AND_MANY
@pytest.mark.parametrize("intermediate", [48, 176, 390])
def test_a_nan_scale_reaches_only_its_own_row(backend, intermediate, tokens):
    """A row's last step is not whole, and the next row's scales follow its own."""
    case = make_case(backend, tokens=tokens, format="nvfp4", intermediate=intermediate)
    clean = case.run()
    case.experts.down.scale.view(torch.uint8)[:, 1::2] = 0x7F
    result = case.run()
    assert result[:, 1::2].isnan().all()
    assert torch.equal(result[:, 0::2], clean[:, 0::2])


@FEW_AND_MANY
def test_global_scales_are_read_at_each_call_with_any_stride(backend, tokens):
    case = make_case(backend, tokens=tokens, format="nvfp4", bias=True)
    down = case.experts.down
    wide = torch.full((4, 3), torch.nan, device=backend.device)
    case.change_experts(down=dataclasses.replace(down, global_scale=wide[:, 1:2]))
    wide[:, 1] = -3 * down.global_scale
    assert_right(case)


def test_quantize_follows_the_published_recipe(device):
    rows = torch.logspace(-7, 0, 40, device=device)[:, None]  # Down to scales that round to zero.
    values = torch.randn(3, 40, 64, device=device) * rows
    values[1] *= 1e-6
    weight = om.quantize(values, "nvfp4", search=False)
    assert (weight.block, weight.scale.dtype) == ((1, 16), FP8)

    blocks = values.cpu().unflatten(2, (-1, 16))
    factor = blocks.abs().amax((1, 2, 3), keepdim=True) / 2688
    scale = (blocks.abs().amax(3, keepdim=True) / (6 * factor)).to(FP8).float()
    grid = torch.tensor(model.E2M1)
    sizes = (blocks / (scale * factor)).abs().clamp(max=6)
    codes = grid[(sizes[..., None] - grid).abs().argmin(-1)] * blocks.sign()
    assert not scale[:, 0].any()
    assert torch.equal(weight.global_scale.cpu(), factor.flatten())
    assert torch.equal(weight.scale.float().cpu(), scale[..., 0])
    assert torch.equal(weight.dequantize().cpu(), (codes * scale * factor).flatten(2))


def test_a_layer_carries_its_global_scales(device, tmp_path):
    def new_layer():
        case = make_case(Backend("cpu", "a16"), format="nvfp4", scales="halves")
        return om.Layer(torch.randn(4, 256), om.Router(2), case.experts)

    first, second, x = new_layer(), new_layer(), torch.randn(5, 256, device=device)
    first.load_state_dict(second.state_dict())
    assert "experts_gate_up_global_scale" in first.state_dict()
    expected = second.to(device)(x)
    assert torch.equal(first.to(device, torch.float16)(x), expected)
    torch.save(first, tmp_path / "layer.pt")
    assert torch.equal(torch.load(tmp_path / "layer.pt", weights_only=False)(x), expected)
    assert torch.equal(torch.compile(first, fullgraph=True, backend="aot_eager")(x), expected)
