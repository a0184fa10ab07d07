"""Inputs whose answer is exact, or known by hand, so that no tolerance can hide a fault."""

import pytest
import torch

import octomoe as om
from cases import make_case
from model import FP8


def unscaled(values, **options):
    return om.Weight(values.to(FP8), values.new_ones(len(values)), **options)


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


def one_activation(backend, gate, up, layout="gate_up", activation="silu"):
    """The output of a layer that computes act(gate, up) and nothing else."""
    rows = {"gate_up": (0, 128), "up_gate": (128, 0), "interleaved": (0, 1)}[layout]
    gate_up = torch.zeros(1, 256, 128, device=backend.device)
    gate_up[0, rows, 0] = gate_up.new_tensor([gate, up])
    identity = torch.eye(128, device=backend.device)
    experts = om.Experts(
        unscaled(gate_up),
        unscaled(identity[None]),
        layout=layout,
        activation=activation,
        precision=backend.precision,
    )
    ids = torch.zeros(1, 1, dtype=torch.int64, device=backend.device)
    return experts(identity[:1], ids, identity[:1, :1])[0, 0].item()


@pytest.mark.parametrize("layout", ["gate_up", "up_gate", "interleaved"])
def test_gate_and_up_are_not_swapped(backend, layout):
    # Swapped, it would be 1.762. The tolerance is one BF16 rounding.
    assert one_activation(backend, 1, 2, layout) == pytest.approx(1.4621, rel=2**-8)


def test_the_limit_clamps_both_halves(backend):
    result = one_activation(backend, 20, -20, activation=om.Activation("silu", limit=10))
    assert result == pytest.approx(-99.995, rel=2**-8)


def test_a_very_negative_gate_keeps_its_relative_accuracy(backend):
    assert one_activation(backend, -20, 1) == pytest.approx(-4.1223e-8, rel=2**-8)


@pytest.mark.parametrize("tokens", [2, 200])
def test_zeros_give_exactly_zero(backend, tokens):
    case = make_case(backend, tokens=tokens, activation="relu2")
    case.x[0] = 0
    case.x[1, :128] = 0
    result = case.run()
    assert not result[0].any()
    assert result.isfinite().all()
