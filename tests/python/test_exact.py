"""Inputs whose answer is exact, or known by hand, so that no tolerance can hide a fault."""

import pytest
import torch

import model
import octomoe as om
from cases import make_case, one_activation, unscaled
from model import FOUR_BIT, FP8


def with_power_of_two_scales(values):
    grid = [len(values), *(-(-size // 128) for size in values.shape[1:])]
    scale = 2.0 ** torch.randint(0, 2, grid, device=values.device)
    return om.Weight(values.to(FP8), scale, block=(128, 128))


def sparse_signs(experts, rows, cols, per_row, device):
    where = torch.rand(experts, rows, cols, device=device).topk(per_row).indices
    signs = torch.randint(0, 2, where.shape, device=device) * 2.0 - 1
    return torch.zeros(experts, rows, cols, device=device).scatter_(2, where, signs)


@pytest.mark.parametrize("tokens", [1, 9, 50, 100, 290])
@pytest.mark.parametrize("layout", ["gate_up", "interleaved", "ungated"])
def test_integer_layer(backend, layout, tokens):
    """FP8 holds every activation, a power of two, and BF16 every sum, a small integer."""
    hidden, intermediate, device = 640, 384, backend.device
    case = make_case(
        backend,
        tokens=tokens,
        hidden=hidden,
        intermediate=intermediate,
        layout=layout,
        activation="relu2",
    )
    case.change_experts(
        gate_up=with_power_of_two_scales(sparse_signs(*case.experts.gate_up.data.shape, 1, device)),
        down=with_power_of_two_scales(sparse_signs(4, hidden, intermediate, 8, device)),
    )
    case.x = torch.randint(-1, 2, case.x.shape, device=device).bfloat16()
    case.weights = torch.randint(1, 4, case.ids.shape, device=device).float()
    expected = case.model()
    result = case.run(out=torch.empty_like(expected, dtype=torch.float32))
    assert expected.abs().mean() > 1
    # An a8 scale is a maximum over 448, which FP32 rounds.
    assert (result - expected).abs().max() <= (1e-3 if case.a8 else 0)


@pytest.mark.parametrize("tokens", [1, 100])
def test_every_finite_code_decodes_exactly(backend, tokens):
    device = backend.device
    codes = torch.tensor(
        [code for code in range(256) if code % 128 != 127] + [0, 0], dtype=torch.uint8
    )
    down = torch.zeros(1, 256, 128, dtype=torch.uint8)
    down[0, torch.arange(256), torch.arange(256) % 128] = codes
    ones = torch.zeros(1, 128, 256, device=device)
    ones[:, :, 0] = 1
    experts = om.Experts(
        unscaled(ones),
        om.Weight(down.view(FP8).to(device), ones.new_ones(1)),
        layout="ungated",
        activation="relu2",
        precision=backend.precision,
    )
    x = torch.ones(tokens, 256, dtype=torch.bfloat16, device=device)
    ids = torch.zeros(tokens, 1, dtype=torch.int32, device=device)

    torch.set_flush_denormal(True)  # A decoder that leans on denormal operands fails under this.
    try:
        result = experts(x, ids, torch.ones_like(x[:, :1]))
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(result.cpu(), codes.view(FP8).bfloat16().expand(tokens, -1))


def assert_picks_columns(backend, identity, down, picked):
    """Exactly, but that an a8 scale is a maximum over 448, which FP32 rounds. A weight that was
    rounded to FP8 would be off by up to 6%."""
    options = {"layout": "ungated", "activation": "relu2", "precision": backend.precision}
    ids = torch.zeros(len(picked), 1, dtype=torch.int32, device=backend.device)
    x = torch.eye(down.shape[1])[picked].to(backend.device)
    result = om.Experts(identity, down, **options)(x, ids, ids + 1.0).double().cpu()
    expected = model.weight_values(down, 0).T.cpu()[picked]
    torch.testing.assert_close(result, expected, rtol=1e-6 * (backend.precision == "a8"), atol=0)


def test_a_very_negative_gate_keeps_its_relative_accuracy(backend):
    assert one_activation(backend, -20, 1) == pytest.approx(-4.1223e-8, rel=2**-8)


@pytest.mark.parametrize("tokens", [1, 100])
@pytest.mark.parametrize(
    ("format", "zero"),
    [
        *((format, None) for format in ("int8", "uint8", "int4", "mxfp4")),
        *(("uint8", zero) for zero in (0, 77, 255)),
        *(("int4", zero) for zero in (0, 16, 127)),
    ],
)
def test_every_integer_and_four_bit_code_decodes_exactly(backend, format, zero, tokens):
    """Token t picks column t of down, in which every byte occurs."""
    if backend.precision == "a8" and format not in FOUR_BIT:
        pytest.skip("a8 takes these codes as they are, or not at all")
    device, size = backend.device, 256
    elements = size // 2 if format.endswith("4") else size
    identity = torch.eye(size, device=device)
    every = (torch.arange(size)[:, None] + torch.arange(elements)).to(device, torch.uint8)[None]

    def weight(data, zero):
        grid = (1, size, size // 32) if format == "mxfp4" else (1, size)
        scale = torch.full(grid, 127, dtype=torch.uint8, device=device)
        zeros = None if zero is None else torch.full_like(scale, zero)
        data = data.view(torch.int8) if format == "int8" else data
        return om.Weight(data, scale, zero=zeros, format=format)

    base = 0 if zero is not None else {"uint8": 128, "int4": 8}.get(format, 0)
    ones = (identity * (2 if format == "mxfp4" else 1) + base).to(torch.uint8)[None]
    ones = ones[..., 0::2] | ones[..., 1::2] << 4 if elements != size else ones
    down = weight(every, zero)
    first = weight(ones, zero and 0)
    assert_picks_columns(backend, first, down, torch.arange(tokens))


@pytest.mark.parametrize("tokens", [1, 100])
@pytest.mark.parametrize("exponents", [(-90, -60), (-40, 50), (60, 95)], ids=str)
@pytest.mark.parametrize(
    ("format", "dtype", "zero_points"),
    [
        ("mxfp4", torch.uint8, False),
        ("int4", torch.uint8, False),
        ("int4", torch.bfloat16, False),
        ("int4", torch.float32, True),
    ],
)
def test_four_bit_scales_of_any_size_stay_exact(
    backend, format, dtype, zero_points, exponents, tokens
):
    """Token t picks a column of down, whose scales rise and fall along each row."""
    device, size = backend.device, 640

    def weight(data, powers, zero):
        scale = (powers + 127 if dtype == torch.uint8 else 2.0**powers).to(device, dtype)
        zero = zero.to(device, torch.uint8) if zero_points else None
        return om.Weight(
            data.to(device, torch.uint8), scale, block=(1, 32), zero=zero, format=format
        )

    grid = torch.zeros(1, size, size // 32)
    ones = torch.eye(size, dtype=torch.uint8)[None] * (2 if format == "mxfp4" else 1)
    ones += 8 if format == "int4" else 0
    first = weight(ones[..., 0::2] | ones[..., 1::2] << 4, grid, grid + 8)
    codes = torch.randint(256, (1, size, size // 2))
    down = weight(codes, torch.randint_like(grid, *exponents), torch.randint_like(grid, 16))
    assert_picks_columns(backend, first, down, torch.randperm(size)[:tokens])
