"""Describing, quantising and dequantising weights."""

import pytest
import torch

import model
import octomoe as om
from cases import FLOATS, random_weight
from octomoe.weight import FORMATS


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("block", [(128, 128), (1, 32), (7, 1000), None])
def test_quantize_rounds_as_pytorch_does(device, block, dtype):
    values = torch.randn(3, 150, 200, device=device).to(dtype).transpose(1, 2)
    weight = om.quantize(values, block=block)
    assert (weight.format, weight.block, weight.data.device) == ("fp8", block, values.device)

    rows, cols = (min(size, most) for size, most in zip(block or (1, 150), (200, 150), strict=True))
    largest = torch.nn.functional.max_pool2d(values.float().abs(), (rows, cols), ceil_mode=True)
    scale = weight.scale.view(largest.shape)
    torch.testing.assert_close(scale, largest / 448, rtol=2e-7, atol=0)
    scale = scale.repeat_interleave(rows, 1).repeat_interleave(cols, 2)[:, :200, :150]
    assert torch.equal(weight.data.float(), (values.float() / scale).to(model.FP8).float())


@pytest.mark.parametrize("experts", [1, 3])
@pytest.mark.parametrize(("format", "zero_points"), [("fp8", False), ("int4", True)])
def test_threads_that_share_a_large_block_quantise_as_one_does(
    device, format, zero_points, experts
):
    """As a single row, the same values go to one warp or thread."""
    values = torch.randn(experts, 512, 256, device=device) + 1
    whole = om.quantize(values, format, (512, 256), zero_points=zero_points)
    flat = values.view(experts, 1, -1)
    row = om.quantize(flat, format, None, zero_points=zero_points, search=False)
    assert torch.equal(whole.dequantize().flatten(1), row.dequantize().flatten(1))


@pytest.mark.parametrize("scale_dtype", [None, torch.bfloat16, torch.float16, torch.uint8])
@pytest.mark.parametrize("block", [(128, 128), (1, 32), None])
@pytest.mark.parametrize(
    ("format", "zero_points", "steps"),
    [
        ("int8", False, 254),
        ("uint8", False, 254),
        ("uint8", True, 255),
        ("int4", False, 14),
        ("int4", True, 15),
    ],
)
def test_integers_are_within_half_a_step(device, format, zero_points, steps, block, scale_dtype):
    values = torch.randn(2, 130, 70, device=device) + 1
    options = {"scale_dtype": scale_dtype, "zero_points": zero_points, "search": False}
    weight = om.quantize(values, format, block, **options)
    assert (weight.format, weight.shape, weight.zero is not None) == (
        format,
        values.shape,
        zero_points,
    )

    size = (min((block or (1, 70))[0], 130), min((block or (1, 70))[1], 70))
    above, below = (
        torch.nn.functional.max_pool2d(side.relu(), size, ceil_mode=True)
        for side in (values, -values)
    )
    least = (above + below if zero_points else 2 * above.maximum(below)) / steps
    scale = model.scale_values(weight.scale).view(least.shape)
    spacing = {None: 1e-6, torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.uint8: 1}[
        scale_dtype
    ]
    assert ((scale > least * (1 - 1e-6)) & (scale < least * (1 + spacing))).all()
    step = scale.repeat_interleave(size[0], 1).repeat_interleave(size[1], 2)[:, :130, :70]
    assert ((weight.dequantize() - values).abs() <= step * 0.5001).all()


def test_mxfp4_rounds_to_nearest_even(device):
    halfway = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]
    values = torch.tensor([*model.E2M1, *halfway, 0.26], device=device)
    expected = torch.tensor([*model.E2M1, 0, 1, 1, 2, 2, 4, 4, 0.5], device=device)
    both = lambda row: torch.cat([row, -row, row / 8, row / -8]).view(1, 1, 64)  # noqa: E731
    weight = om.quantize(both(values), "mxfp4", search=False)
    assert (weight.block, weight.scale.tolist()) == ((1, 32), [[[127, 124]]])
    assert weight.data[0, 0, :4].tolist() == [0x10, 0x32, 0x54, 0x76]
    assert torch.equal(weight.dequantize(), both(expected))


@pytest.mark.parametrize("format", FLOATS)
def test_a_float_format_is_a_copy(device, format):
    values = torch.randn(2, 5, 3, device=device).transpose(1, 2)
    expected = values.to(FLOATS[format], copy=True).float()
    weight = om.quantize(values, format)
    values.zero_()
    assert (weight.format, weight.scale) == (format, None)
    assert torch.equal(weight.dequantize(), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_quantize_to_zeros(device, format):
    assert not om.quantize(torch.zeros(1, 4, 4, device=device), format).dequantize().any()


@pytest.mark.parametrize("format", FORMATS[3:])
def test_nan_spoils_its_scale_and_no_other(device, format):
    values = torch.ones(1, 2, 4, device=device)
    values[0, 1, 2] = torch.nan
    assert om.quantize(values, format, None).dequantize().isfinite().tolist() == [
        [[True] * 4, [False] * 4]
    ]


@pytest.mark.parametrize(
    "description",
    [
        {"scales": "tensor"},
        {"scales": "halves"},
        {"scales": "channel", "scale_dtype": torch.bfloat16},
        {"scales": (128, 128), "offset": (64, 100)},
        {"scales": (1, 32), "scale_dtype": torch.uint8, "row_padding": 5},
        {"format": "fp16", "row_padding": 1},
        {"format": "int8", "scales": "channel"},
        {"format": "uint8", "zero": "each", "offset": (64, 100)},
        {"format": "int4", "zero": "packed", "scales": (1, 32), "offset": (0, 30)},
        {"format": "mxfp4"},
        {"format": "nvfp4", "offset": (0, 6)},
        {"format": "nvfp4", "scales": "halves"},
    ],
)
def test_dequantize(device, description):
    weight = random_weight(3, 130, 70, device, **description)
    expected = torch.stack([model.weight_values(weight, expert) for expert in range(3)])
    assert torch.equal(weight.dequantize(), expected.float())


def test_the_arguments_stay_readable():
    data, scale = torch.zeros(2, 4, 8).to(model.FP8), torch.ones(2, 1, 2)
    weight = om.Weight(data, scale, block=[8, 8], offset=(0, 4))
    assert weight.data is data
    assert weight.scale is scale
    assert (weight.block, weight.offset, weight.format) == ((8, 8), (0, 4), "fp8")
    assert weight.zero is weight.bias is None


@pytest.mark.parametrize("layout", ["gate_up", "up_gate"])
@pytest.mark.parametrize(("intermediate", "block_rows"), [(65, 128), (224, 128), (50, 32)])
def test_scales_that_fit_two_readings_are_refused(intermediate, block_rows, layout):
    block = (block_rows, 128)
    gate, up = (om.quantize(torch.randn(1, intermediate, 128), block=block) for _ in range(2))
    down = om.quantize(torch.randn(1, 128, intermediate))
    data, scale = torch.cat((gate.data, up.data), 1), torch.cat((gate.scale, up.scale), 1)
    with pytest.raises(ValueError, match=r"in two ways.*a pair \(gate, up\).*blocked_whole=True"):
        om.Experts(om.Weight(data, scale, block=block), down, layout=layout)


@pytest.mark.parametrize(
    ("intermediate", "layout", "says_so"),
    [(224, "gate_up", True), (192, "gate_up", False), (224, "interleaved", False)],
)
def test_scales_of_one_matrix_are_read_as_such(intermediate, layout, says_so):
    rows = torch.randn(1, 2 * intermediate, 128) * torch.linspace(0.1, 1, 2 * intermediate)[:, None]
    made, down = om.quantize(rows), torch.randn(1, 128, intermediate)
    given = om.Weight(made.data, made.scale, block=made.block, blocked_whole=says_so)
    inputs = (torch.randn(3, 128), torch.zeros(3, 1, dtype=torch.int32), torch.ones(3, 1))
    expected = om.reference(om.Experts(made.dequantize(), down, layout=layout), *inputs)
    for weight in (made, given):
        result = om.Experts(weight, down, layout=layout)(*inputs)
        assert (result - expected).norm() < 0.01 * expected.norm()
