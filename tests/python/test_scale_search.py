"""The search for four-bit scales, against compressed-tensors' rounding and against every scale."""

import pytest
import torch

import model
import octomoe as om

KINDS = {
    "int4": {"format": "int4", "scale_dtype": torch.bfloat16},
    "int4 with zero points": {"format": "int4", "scale_dtype": torch.bfloat16, "zero_points": True},
    "int4 by row": {"format": "int4", "block": None},
    "int4 in fp16": {"format": "int4", "group_size": 128, "scale_dtype": torch.float16},
    "mxfp4": {"format": "mxfp4"},
    "nvfp4": {"format": "nvfp4"},
}


def group_errors(rounded, values, size):
    return (rounded.double() - values).square().view(-1, size).sum(1)


@pytest.mark.parametrize(
    ("kind", "share"),
    [("int4", 0.8), ("int4 with zero points", 0.9), ("nvfp4", 0.8), ("mxfp4", 1.02)],
)
def test_the_error_beside_that_of_plain_rounding(kind, share):
    """MXFP4's powers of two leave nothing to gain, and undoing its shrinking costs 1%."""
    pytest.importorskip("compressed_tensors", reason="compressed-tensors is not installed")
    from perplexity import plainly_rounded

    values, options = torch.randn(1, 64, 512).bfloat16(), KINDS[kind]
    plain = plainly_rounded(values[0], options["format"], options.get("zero_points", False))
    ours = om.quantize(values, **options).dequantize()
    assert group_errors(ours, values, 32).sum() < share * group_errors(plain, values, 32).sum()


@pytest.mark.parametrize("kind", KINDS)
def test_no_other_scale_does_much_better(kind):
    """Here every value goes to its nearest level, for each scale and zero point there is."""
    values = torch.randn(1, 4, 128) * torch.randn(1, 4, 128).mul(0.3).exp()
    weight = om.quantize(values, **KINDS[kind])
    size = (weight.block or (1, 128))[1]
    if weight.format == "int4":
        zeros = range(16) if weight.zero is not None else (7, 8)  # 7 is a negative scale.
        grids, scales = [torch.arange(16.0) - zero for zero in zeros], torch.logspace(-1, 0.3, 200)
    else:
        grids, codes = [torch.tensor(model.E2M1[:8]) * torch.tensor([[1], [-1]])], torch.arange(127)
        scales = 2.0 ** torch.arange(-8, 4)
        if weight.format == "nvfp4":
            scales = codes.byte().view(model.FP8).float() * weight.global_scale
    levels = torch.stack([grid.flatten() for grid in grids]).flatten(1) * scales[:, None, None]
    errors = (values.view(-1, size, 1, 1, 1) - levels).square().amin(-1).sum(1)
    least = errors.flatten(1).amin(1)
    assert group_errors(weight.dequantize(), values, size).sum() < 1.03 * least.sum()


@pytest.mark.parametrize("kind", KINDS)
def test_the_values_do_not_shrink(kind):
    """Least squares alone would leave them 0.6% to 1.3% short. Half of the least may remain."""
    values = torch.randn(1, 256, 512)
    rounded = om.quantize(values, **KINDS[kind]).dequantize()
    assert abs((rounded * values).sum() / values.square().sum() - 1) < 0.003


def test_values_that_were_mxfp4_come_back_exactly():
    codes = torch.randint(256, (2, 64, 64), dtype=torch.uint8)
    codes[:, :32] &= 0x33  # These groups use only the small codes.
    scale = torch.randint(100, 150, (2, 64, 4), dtype=torch.uint8)
    values = om.Weight(codes, scale, format="mxfp4").dequantize()
    assert torch.equal(om.quantize(values.bfloat16(), "mxfp4").dequantize(), values)


def awkward_values():
    """Rows of every magnitude, of one sign, of one value, and with a partial last group."""
    values = torch.randn(3, 80, 208) * torch.logspace(-38, 37, 80)[:, None]
    values[1] = values[1].abs()
    values[2, :, 32:] = values[2, :, :1]
    values[2, :, :32] = 0
    return values


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("nvfp4", "int4 in fp16")])
def test_any_magnitude(kind):
    """The worst is a row of one value, midway between E2M1's 4 and 6."""
    values = awkward_values()[:, 3:]
    errors = om.quantize(values, **KINDS[kind]).dequantize().double() - values
    assert (errors.norm(dim=2) <= 0.22 * values.double().norm(dim=2)).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_gpu_chooses_as_the_cpu_does(cuda, kind, dtype):
    for values in (torch.randn(4, 256, 1024), awkward_values()[:, 30:45]):
        ours, theirs = (om.quantize(values.to(on, dtype), **KINDS[kind]) for on in (cuda, "cpu"))
        for name in ("data", "scale", "zero", "global_scale"):
            if (tensor := getattr(theirs, name)) is not None:
                own = getattr(ours, name).cpu()
                assert torch.equal(own.view(torch.uint8), tensor.view(torch.uint8)), name


def test_group_size_stands_for_a_block():
    values = torch.randn(1, 4, 256)
    assert om.quantize(values, "int4").block == (1, 32)
    assert om.quantize(values, "int4", (128, 128)).block == (128, 128)
    assert om.quantize(values, "fp8", group_size=64).block == (1, 64)
    with pytest.raises(ValueError, match="block and group_size were given"):
        om.quantize(values, "int4", (1, 32), group_size=32)
