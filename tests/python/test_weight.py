"""Describing, quantising and dequantising weights."""

import pytest
import torch

import model
import octomoe as om
from cases import random_weight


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


def test_zeros_quantize_to_zeros(device):
    assert not om.quantize(torch.zeros(1, 4, 4, device=device)).dequantize().any()


def test_nan_spoils_its_scale_and_no_other(device):
    values = torch.ones(1, 2, 4, device=device)
    values[0, 1, 2] = torch.nan
    assert om.quantize(values, block=None).scale.isfinite().tolist() == [[True, False]]


@pytest.mark.parametrize(
    "description",
    [
        {"scales": "tensor"},
        {"scales": "halves"},
        {"scales": "channel", "scale_dtype": torch.bfloat16},
        {"scales": (128, 128), "offset": (64, 100)},
        {"scales": (1, 32), "scale_dtype": torch.uint8, "row_padding": 5},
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
